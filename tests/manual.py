"""Follow a page of the manual as its reader would: every block, in order, in the working folder."""

import io
import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from dropserve.cli.local_server import local_server
from dropserve.cli.main import main, make_parser

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix().removeprefix("docs/").removesuffix(".md"): page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
ADDRESS = "127.0.0.1:3000"
# Set-up, benchmarks, and the deployment tools, whose files tests/deploy holds to account.
OTHER_PROGRAMS = re.compile(
    r"(REPLICAS=2 )?(make|pip|apt|python benchmarks/|docker|kubectl|bentoml|export )"
)


def blocks(name):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


class Reader(ExitStack):
    """`dropserve serve` stays up until the next one, on a free port that stands in for 3000.

    A command that matches `only_parse` is not run.
    """

    def __init__(self, only_parse=r"(?!)"):
        super().__init__()
        self.ran, self.replies, self.address = [], [], None
        self._only_parse, self._names = only_parse, {}

    def follow(self, name):
        for kind, text in blocks(name):
            if kind == "python":
                self._python(text)
            elif kind == "console":
                self._console(text)
            elif kind == "sh":
                for line in filter(None, text.splitlines()):
                    self.shell(line)
            else:
                assert not re.search(r"^(dropserve|curl) ", text, re.MULTILINE), "Mark it as sh."

    def shell(self, line):
        if OTHER_PROGRAMS.match(line):
            return
        program, *words = shlex.split(self._addressed(line), comments=True)
        if program == "curl":
            assert self.address, "No server has been started."
            command = self._addressed(line) + " -sS --fail-with-body --noproxy '*'"
            reply = subprocess.check_output(command, shell=True)
            if re.search("/(predict|uncertainty)", line):
                self.replies.append(json.loads(reply)["outputs"])
        else:
            assert program == "dropserve"
            make_parser().parse_args(words)
            if re.search(self._only_parse, line):
                return
            if words[0] == "serve":
                self.close()
                self.address = self.enter_context(local_server(*words[1:])).url.split("/")[-1]
            else:
                assert main(words) == 0, line
        self.ran.append(line)

    def _python(self, text):
        file = re.match(r"# (\w+\.py)\n", text)
        if file:
            Path(file[1]).write_text(text)
        if "dropserve.service" in text:
            # BentoML fixes its model store when it is imported.
            subprocess.run([sys.executable, "-c", text], check=True)
        elif not file:
            exec(self._addressed(text.replace("epochs=15", "epochs=1")), self._names)
        self.ran.append(text)

    def _console(self, text):
        line, shown = text.split("\n", 1)
        with redirect_stdout(io.StringIO()) as printed:
            main(shlex.split(line)[2:])
        assert printed.getvalue() == shown
        self.ran.append(line)

    def _addressed(self, text):
        assert self.address or ADDRESS not in text or text.startswith("dropserve serve")
        return text.replace(ADDRESS, self.address or ADDRESS)
