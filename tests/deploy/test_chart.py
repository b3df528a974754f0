"""The Helm chart, rendered by Helm and checked against Kubernetes' own schemas."""

import json
import subprocess

import kubernetes_validate
import pytest
import yaml

from headrace.cli.arguments import ServerParser
from headrace.cli.resolving import resolved
from headrace.engine.stats import METRICS
from scripts.generate import ROOT
from tests.support.programs import program

CHART = ROOT / "deploy" / "helm"
EVERYTHING = {
    "imagePullSecrets": [{"name": "pull"}],
    "model": '/data/a "b": {{ c }} #d',
    "args": ["--max-model-len=1000000", "--chat-template", "{{ x }}\n- y"],
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "tensorParallelSize": 4,
    "cache": {"persistentVolumeClaim": {"claimName": "models"}},
    "apiKey": {"secretName": "keys"},
    "drainSeconds": 1000000,
    "podMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "autoscaling": {"enabled": True},
    "nodeSelector": {"card": "h100"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
}


def helm(values, *command):
    return subprocess.run(
        [program("helm"), *command, CHART, "--values=-"],
        input=json.dumps({"image": "headrace:1"} | values),
        capture_output=True,
        text=True,
    )


def render(values):
    done = helm(values, "template", "chat")
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout)}


def pod_of(objects):
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def as_serve_reads(container):
    command, *arguments = container["args"]
    assert command == "serve"
    server, [(engine, _)] = resolved(ServerParser(command, "", "").read(arguments), print)
    return dict(server) | dict(engine)


@pytest.mark.parametrize("version", ["1.30", "1.37"])
@pytest.mark.parametrize("values", [{}, {"gpu": False}, EVERYTHING], ids=["gpu", "cpu", "all"])
def test_what_it_renders_is_valid(values, version):
    objects = render(values)
    objects.pop("PodMonitor", None)  # not one of Kubernetes' own kinds
    assert {"Deployment", "Service"} <= set(objects)
    for each in objects.values():
        kubernetes_validate.validate(each, version, strict=True)


def test_the_schemas_catch_a_misspelt_field():
    objects = render({"tolerations": [{"kye": "nvidia.com/gpu"}]})
    with pytest.raises(kubernetes_validate.ValidationError, match="kye"):
        kubernetes_validate.validate(objects["Deployment"], "1.37", strict=True)


def test_helm_finds_nothing_to_warn_of():
    done = helm(EVERYTHING, "lint", "--strict")
    assert done.returncode == 0, done.stdout


def test_values_reach_headrace_serve_as_they_are():
    _, container = pod_of(render(EVERYTHING))
    given = as_serve_reads(container)
    assert (given["model"], given["device"]) == (EVERYTHING["model"], "cuda")
    assert (given["max_model_len"], given["chat_template"]) == (1000000, "{{ x }}\n- y")
    secret = {"secretKeyRef": {"name": "keys", "key": "api-key"}}
    key = {"name": "HEADRACE_API_KEY", "valueFrom": secret}
    assert container["env"] == [key, *EVERYTHING["env"]]


@pytest.mark.parametrize(("gpu", "cards"), [(True, 4), (False, None)])
def test_each_rank_gets_a_gpu_unless_it_runs_on_cpus(gpu, cards):
    _, container = pod_of(render({"gpu": gpu, "tensorParallelSize": 4}))
    assert container["resources"]["limits"].get("nvidia.com/gpu") == cards
    given = as_serve_reads(container)
    assert (given["tensor_parallel_size"], given["device"]) == (4, "cuda" if gpu else "cpu")


def test_the_parts_name_each_other():
    objects = render(EVERYTHING)
    deployment, (pod, container) = objects["Deployment"], pod_of(objects)
    labels = deployment["spec"]["template"]["metadata"]["labels"].items()
    service, monitor = objects["Service"]["spec"], objects["PodMonitor"]["spec"]
    assert service["selector"].items() <= labels
    assert monitor["selector"]["matchLabels"].items() <= labels

    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert {each["targetPort"] for each in service["ports"]} == set(ports)
    assert f"HEADRACE_OPENAI_PORT={ports['openai']} " in (ROOT / "Dockerfile").read_text()
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["httpGet"] == {"path": "/health", "port": "openai"}
    (scraped,) = monitor["podMetricsEndpoints"]
    assert scraped["port"] == "openai"
    assert scraped["authorization"] == {"credentials": {"name": "keys", "key": "api-key"}}

    volumes = {each.pop("name"): each for each in pod["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
    assert set(mounted) == {"/data", "/tmp", "/dev/shm"}
    assert mounted["/data"] == EVERYTHING["cache"]

    scaler = objects["HorizontalPodAutoscaler"]["spec"]
    assert scaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    gauges = [metric.name for metric in METRICS if metric.kind == "gauge"]
    assert scaler["metrics"][0]["pods"]["metric"]["name"] in gauges
    assert "replicas" not in deployment["spec"]


def test_the_grace_period_outlasts_the_pause_and_the_draining():
    pod, container = pod_of(render({"drainSeconds": 300}))
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    assert as_serve_reads(container)["drain_seconds"] == 300
    assert pod["terminationGracePeriodSeconds"] > int(pause) + 300


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": ""}, "image is empty"),
        ({"tensorParallelSize": 0}, "tensorParallelSize"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"autoscaling": {"enabled": True, "minReplicas": 9}}, "minReplicas is 9"),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    done = helm(values, "template", "chat")
    assert done.returncode and named in done.stderr
