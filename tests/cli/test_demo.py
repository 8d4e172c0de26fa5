import re
import shlex
import subprocess

import httpx

from dropserve.cli.local_server import COMMAND, local_server


def test_the_demo_runs_and_its_last_lines_work(tmp_path):
    shown = subprocess.check_output([*COMMAND, "demo"], cwd=tmp_path, text=True)
    accuracy = re.search(r"accuracy +([\d.]+)%", shown)
    assert float(accuracy[1]) > 95
    # Once over all the digits, and once for the one that is drawn.
    entropies = re.findall(r"entropy +([\d.]+) +([\d.]+)", shown)
    assert [float(clean) < float(corrupted) for clean, corrupted in entropies] == [True, True]

    serve, *curls = map(shlex.split, shown.splitlines()[-3:])
    assert serve[0].endswith("dropserve")
    assert serve[1:] == ["serve", "bundles/digits"]
    with local_server(serve[2], cwd=tmp_path) as server:
        for curl in curls:
            command = [word.replace("http://127.0.0.1:3000", server.url) for word in curl]
            reply = subprocess.check_output([*command, "-sf", "--noproxy", "*"], cwd=tmp_path)
            assert len(httpx.Response(200, content=reply).json()["outputs"]["output"]["label"]) == 2
