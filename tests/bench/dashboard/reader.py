"""Someone who reads the site in a browser, with no network."""

import functools
import http.server
import threading
from urllib.parse import urlsplit

PLOT = "$('#main-graph').data('plot')"


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class Reader:
    """Notes in `problems` each script error, and each request that fails or isn't for the site."""

    def __init__(self, browser, site):
        # From the folder above, as on GitHub Pages, where the site isn't at the root either.
        handler = functools.partial(Quiet, directory=site.parent)
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.address = f"http://127.0.0.1:{self._server.server_port}/{site.name}/"
        self.problems = []
        self.context = browser.new_context(viewport={"width": 1280, "height": 900})
        self.context.set_default_timeout(90_000)
        self.context.route("**", self._admit)  # which also turns the cache off
        self.context.on("weberror", lambda error: self.problems.append(error.error.stack))
        self.context.on("requestfailed", self._note_failure)
        self.context.on("response", lambda r: r.status >= 400 and self.problems.append(r.url))
        self.context.on("console", lambda m: m.type == "error" and self.problems.append(m.text))
        self.page = self.context.new_page()

    def _admit(self, route):
        if urlsplit(route.request.url).netloc == urlsplit(self.address).netloc:
            route.continue_()
        else:
            route.abort()

    def _note_failure(self, request):
        if request.failure != "net::ERR_ABORTED":  # the reader left the page before the answer
            self.problems.append(request.url)

    def close(self):
        self.context.close()
        self._server.shutdown()
        self._server.server_close()

    def open(self, path="index.html"):
        self.page.goto("about:blank")
        self.page.goto(self.address + path)
        return self

    def open_graph(self, benchmark):
        return self.open(f"graphs.html#{benchmark}").wait_for_graph()

    def wait_for_graph(self):
        self.page.wait_for_function(f"window.$ && $('#above').length && !$.active && !!{PLOT}")
        return self

    def open_tiles(self):
        """The titles of the grid's tiles, once all are drawn."""
        drawn = "$('.benchmark-plot').length && !$('.benchmark-plot:not(:has(canvas))').length"
        self.open("graphs.html").page.wait_for_function(drawn)
        return self.texts(".benchmark-text")

    def click(self, selector):
        self.page.locator(selector).first.click()
        return self

    def texts(self, selector):
        """Of the matches that can be seen, with single spaces."""
        found = self.page.locator(selector).filter(visible=True).all_inner_texts()
        return [" ".join(text.split()) for text in found]

    def text(self, selector):
        self.page.locator(selector).first.wait_for()
        return " ".join(self.texts(selector))

    def findings(self, device="cpu", which="unmended"):
        """The front page's rows of slowdowns and crashes, under the hash of each one's commit."""
        groups = f"#{device} .{which} .culprit"
        return {
            heading[:8]: self.texts(f"{groups} >> nth={number} >> .finding")
            for number, heading in enumerate(self.texts(f"{groups} h4"))
        }

    def verdicts(self, device="cpu"):
        """The front page's word on each commit."""
        column = {"cpu": 2, "cuda": 3}[device]
        hashes = self.texts("#commits td .hash")
        return dict(zip(hashes, self.texts(f"#commits td:nth-child({column})"), strict=True))

    def lines(self):
        """The graph's lines, each as microseconds by commit."""
        series = self.page.evaluate(
            f"{PLOT}.getData().map(s => s.data.map(([x, y]) => [$.asv.get_commit_hash(x), y]))"
        )
        lines = [{commit: round(1e6 * y) for commit, y in line if y is not None} for line in series]
        return [line for line in lines if line]

    def point_at(self, number):
        """Move the mouse to a point of the graph's first line, and return where that is."""
        x, y = self.page.evaluate(
            f"""number => {{
                const plot = {PLOT}, [x, y] = plot.getData()[0].data[number];
                const frame = $('#main-graph')[0].getBoundingClientRect();
                const point = plot.pointOffset({{x, y}});
                return [frame.left + point.left, frame.top + point.top];
            }}""",
            number,
        )
        self.page.mouse.move(x, y)
        return x, y
