"""The values that `info=` asks for, out of a simulator's info and on its device."""

from collections.abc import Mapping

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlstore.collect.dtypes import Dtypes, check_rounding, dtype_of
from rlstore.collect.infos import Kept, is_shown, misfit, values_in
from rlstore.collect.spelling import Spelling
from rlstore.collect.tensors.alarms import Alarms
from rlstore.collect.tensors.finals import by_row
from rlstore.errors import DtypeError, ShapeError, UnsupportedError
from rlstore.schema.arrays import NATIVE
from rlstore.schema.field import Spec
from rlstore.schema.keys import Key, show


class DeviceInfos:
    """Reads the kept values of `count` environments. `shown` are those that a policy is given."""

    def __init__(
        self,
        defaults: Mapping[Key, object],
        count: int,
        device: torch.device,
        dtypes: Dtypes,
        alarms: Alarms,
    ) -> None:
        self._count, self._device, self._alarms = count, device, alarms
        self._dtypes, self._spelling = dtypes, Spelling(defaults)
        self._hosts = {key: Kept({key: default}) for key, default in defaults.items()}
        self._defaults: dict[Spec, Tensor] = {}
        for key, host in self._hosts.items():
            if (spec := host.specs[0]).kind != "dense" or spec.key[1:] != key:
                raise UnsupportedError(
                    f"info= gives {show(key)} the default {defaults[key]!r:.80}, but a simulator's "
                    "values must be dense tensors.\nGive a number or an array, or leave it out."
                )
            dtype = dtype_of(spec, dtypes)  # some devices have no float64
            spec = spec._replace(dtype=dtype if dtype in NATIVE else torch.float32)
            default = torch.as_tensor(defaults[key], dtype=spec.dtype, device=device)
            self._defaults[spec] = default.expand(count, *spec.unit)
        self.specs = list(self._defaults)
        self.shown = list(filter(is_shown, self.specs))

    def before_step(self, info: object) -> list[Tensor]:
        """The values of `shown`, in the state that `info` came with."""
        return [self._read(spec, info) for spec in self.shown]

    def after_step(self, info: object, done: Tensor) -> list[Tensor]:
        """The values of a step. Where it ended an episode, they may be in "final_info"."""
        self._spelling.check(info)
        bundles = [self._read(spec, info) for spec in self.specs]
        if isinstance(info, Mapping) and (finals := info.get("final_info")) is not None:
            pairs = zip(self.specs, bundles, strict=True)
            return [self._read(spec, finals).where(by_row(done, x), x) for spec, x in pairs]
        return bundles

    def _read(self, spec: Spec, info: object) -> Tensor:
        key, default, count = spec.key[1:], self._defaults[spec], self._count
        value, masks = info, []
        for name in key:
            if not isinstance(value, (Mapping, TensorDictBase)):
                break
            masks.append(value.get(f"_{name}", None))
            if (value := value.get(name, None)) is None:
                return default
        if not isinstance(value, Tensor):  # so it is on the host already
            (array,) = self._hosts[key].read(lambda key: values_in(info, key, count))
            value, masks = torch.from_numpy(np.asarray(array)), []
        if value.shape == (count, 1) and not spec.shape:
            value = value[:, 0]
        try:
            if value.shape not in (default.shape, spec.shape):
                raise ShapeError(
                    f"{show(spec.key)} has shape {tuple(value.shape)}, but its default calls for "
                    f"{tuple(default.shape)}."
                )
            value = value.detach().expand(default.shape)
            for mask in masks:
                if mask is not None:
                    given = by_row(torch.as_tensor(mask, device=value.device).bool(), value)
                    value = value.where(given, default.to(value.device))
            check_rounding(spec.key, value, self._dtypes)
            return self._alarms.cast(spec.key, value.to(self._device), spec.dtype)
        except (DtypeError, ShapeError) as error:
            raise misfit(error, key) from None
