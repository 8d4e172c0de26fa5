import re
import subprocess
import sys
from pathlib import Path

import schemathesis
from serving import run_examples


def test_schemathesis_finds_nothing(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/docs.json"]
    options = (
        "--max-examples 20 --generation-deterministic --checks all --suppress-health-check all"
    )
    # A schema cannot say that a tensor's data fills its shape, so some requests that fit it fail.
    options += " --exclude-checks positive_data_acceptance"
    run = subprocess.run([*command, *options.split()], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


def test_the_description_is_valid_and_shows_the_real_inputs(server):
    description = schemathesis.openapi.from_url(f"{server.url}/docs.json")
    description.validate()
    operation = description.raw_schema["paths"]["/predict"]["post"]
    mlp = operation["requestBody"]["content"]["application/json"]["schema"]["anyOf"][0]
    x = mlp["properties"]["inputs"]["anyOf"][0]["properties"]["x"]
    assert (x["description"], x["items"]["maxItems"]) == ("x:float32[batch,8]", 8)


def test_every_example_runs(server):
    assert run_examples(server) == 4 + 2 + 4


def test_swagger_loads_from_this_server_alone(server):
    page = server.http.get("/").text
    assert "://" not in page
    links = set(re.findall(r'"\./([^"]+)"', page))
    assert [server.http.get(link).status_code for link in links] == [200] * 3
