"""The clients here run in process: their URL is only the address that the service sees."""

import pytest
from serving import rows
from starlette.testclient import TestClient

from dropserve.service import create_service

ONE = {"inputs": rows(1).tolist()}
ELSEWHERE = "http://192.0.2.1"


def client(bundle, url, **options):
    service = create_service({"secret-name": bundle("mlp")}, **options)
    return TestClient(service.to_asgi(), base_url=url)


def test_without_a_key_a_service_answers_on_loopback_alone(bundle):
    with client(bundle, "http://127.0.0.1") as http:
        assert http.post("/predict", json=ONE).status_code == 200
        posing = {"X-Forwarded-For": "127.0.0.1", "Host": "127.0.0.1"}
        for path in ("/predict", "/uncertainty", "/v2/models/secret-name/infer"):
            reply = http.post(ELSEWHERE + path, json=ONE, headers=posing)
            assert reply.status_code == 403
            assert "allow_unauthenticated=True" in reply.json()["error"]
        for path in ("/metrics", "/schema.json", "/v2/models/secret-name"):
            assert http.get(ELSEWHERE + path).status_code == 403
        assert "secret-name" not in http.get(f"{ELSEWHERE}/docs.json").text
        assert http.get(f"{ELSEWHERE}/readyz").status_code == 200


@pytest.mark.parametrize("options", [{"api_key": "k"}, {"allow_unauthenticated": True}])
def test_a_key_or_the_owner_s_word_opens_it_to_other_hosts(bundle, options):
    with client(bundle, ELSEWHERE, **options) as http:
        assert http.post("/predict", json=ONE, headers={"X-API-Key": "k"}).status_code == 200


def test_the_models_are_described_to_the_key_s_holder_alone(bundle):
    with client(bundle, "http://127.0.0.1", api_key="k") as http:
        assert "secret-name" in http.get("/docs.json", headers={"X-API-Key": "k"}).text
        locked = http.get("/docs.json")
        assert "secret-name" not in locked.text
        assert locked.json()["paths"] == {}
        assert locked.json()["components"]["securitySchemes"]["key"]["scheme"] == "bearer"
