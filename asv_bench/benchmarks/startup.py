"""Import time, in a fresh interpreter."""


def timeraw_import() -> str:
    return "import rlstore"
