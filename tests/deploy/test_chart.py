"""What operators expect of the chart, read from what Helm renders."""

import json

import pytest
import yaml

from tests.deploy.stacks import chart_servers
from tests.deploy.tools import ALERTS, CHART, EXAMPLES, ToolError, container, pod, render

pytestmark = pytest.mark.tools

BACKENDS = ["worker", "clip", "reward"]


@pytest.fixture(params=EXAMPLES)
def objects(request):
    return render(request.param)


def labels(deployment):
    return deployment["spec"]["template"]["metadata"]["labels"]


def selected(selector, deployments):
    wanted = selector["matchLabels"].items()
    return {name for name, each in deployments.items() if wanted <= labels(each).items()}


def volume_at(deployment, path):
    [mount] = [m for m in container(deployment)["volumeMounts"] if m["mountPath"] == path]
    [volume] = [v for v in pod(deployment)["volumes"] if v["name"] == mount["name"]]
    return volume | mount


def test_the_defaults_need_no_operator_and_hold_no_key():
    objects = render()
    assert objects.keys() == {
        *("Deployment", "Service", "PodDisruptionBudget", "PersistentVolumeClaim"),
        *("NetworkPolicy", "Pod", "ConfigMap"),
    }
    env = {entry["name"]: entry for entry in container(objects["Deployment"]["gateway"])["env"]}
    folder = env["ETA_API_KEYS_FILE"]["value"].removesuffix("/keys")
    sources = volume_at(objects["Deployment"]["gateway"], folder)["projected"]["sources"]
    assert sources[0]["secret"]["name"] == "eta-api-keys"
    assert "ETA_ALLOW_ANONYMOUS" not in env


def test_every_pod_has_a_read_only_root_a_home_and_no_injected_variables(objects):
    for name, server in chart_servers(objects).items():
        deployment = objects["Deployment"][name]
        assert container(deployment)["securityContext"]["readOnlyRootFilesystem"]
        assert "emptyDir" in volume_at(deployment, server.env["HOME"])
        assert server.env["USER"]
        assert pod(deployment)["enableServiceLinks"] is False


def test_a_model_has_its_time_to_load_before_the_probe_or_the_rollout_gives_up():
    for deployment in render(values="startupSeconds: 7200")["Deployment"].values():
        probe = container(deployment)["startupProbe"]
        assert probe["periodSeconds"] * probe["failureThreshold"] == 7200
        assert deployment["spec"]["progressDeadlineSeconds"] > 7200


@pytest.mark.parametrize("seconds", [30, 95, 600])
def test_the_pause_and_the_drain_fit_in_the_grace_period(seconds):
    objects = render(values=f"shutdownSeconds: {seconds}")
    for name, server in chart_servers(objects).items():
        deployment = objects["Deployment"][name]
        pause = container(deployment)["lifecycle"]["preStop"]["sleep"]["seconds"]
        drain = int(server.flag("--drain-seconds") or server.flag("--shutdown-timeout"))
        assert pause >= 3
        assert drain >= 0.8 * seconds
        assert pause + drain < pod(deployment)["terminationGracePeriodSeconds"] == seconds


@pytest.mark.parametrize(
    ("example", "values", "surging"),
    [
        ("production", "", {"gateway"}),
        ("production", "clip: {gpu: ''}", {"gateway", "clip"}),
        ("cpu-trial", "", {"gateway"}),
        ("cpu-trial", "modelCache: {persistent: false}", {"gateway", *BACKENDS}),
    ],
)
def test_a_pod_that_holds_a_gpu_or_a_volume_is_replaced_without_surge(example, values, surging):
    deployments = render(example, values)["Deployment"]
    rolls = {name: each["spec"]["strategy"]["rollingUpdate"] for name, each in deployments.items()}
    assert {name for name, roll in rolls.items() if roll["maxSurge"]} == surging


def test_placement_reaches_the_pods():
    deployments = render("one-gpu-node")["Deployment"]
    for name in BACKENDS:
        assert {"runtimeClassName", "nodeSelector", "tolerations"} <= pod(deployments[name]).keys()
    assert "runtimeClassName" not in pod(deployments["gateway"])


def test_vllm_gets_a_gpu_for_each_shard_and_shared_memory():
    objects = render("production")
    worker = objects["Deployment"]["worker"]
    assert chart_servers(objects)["worker"].flag("--tensor-parallel-size") == "2"
    assert container(worker)["resources"]["limits"]["nvidia.com/gpu"] == 2
    assert volume_at(worker, "/dev/shm")["emptyDir"]["medium"] == "Memory"


def test_each_model_server_gets_a_claim_of_its_own_by_default():
    objects = render()
    for name in BACKENDS:
        claim = volume_at(objects["Deployment"][name], "/models")["persistentVolumeClaim"]
        assert claim["claimName"] == objects["PersistentVolumeClaim"][name]["metadata"]["name"]


def test_an_offline_cluster_reads_its_own_registry_and_volume():
    objects = render("production")
    assert "PersistentVolumeClaim" not in objects
    for name in BACKENDS:
        volume = volume_at(objects["Deployment"][name], "/models")
        assert volume["readOnly"]
        assert volume["persistentVolumeClaim"]["claimName"] == "eta-models"
        assert chart_servers(objects)[name].env["HF_HUB_OFFLINE"] == "1"
    for spec in (pod(objects["Deployment"]["clip"]), objects["Pod"]["test"]["spec"]):
        assert spec["imagePullSecrets"] == [{"name": "registry-login"}]
        assert spec["containers"][0]["image"].startswith("registry.example.com/team/eta-")


def test_an_external_worker_replaces_ours_and_each_secret_goes_only_where_it_is_needed():
    objects = render("external-worker")
    assert not any("worker" in components for components in objects.values())
    servers = chart_servers(objects)
    assert servers["gateway"].env["ETA_WORKER_URL"] == "http://vllm.serving:8000/v1"
    secrets = {"HF_TOKEN", "ETA_API_KEYS_FILE", "ETA_WORKER_API_KEY"}
    assert secrets & servers["gateway"].env.keys() == {"ETA_API_KEYS_FILE", "ETA_WORKER_API_KEY"}
    assert secrets & servers["reward"].env.keys() == {"HF_TOKEN"}


@pytest.mark.parametrize("outside", [["clip"], ["reward"], BACKENDS])
def test_an_outside_guard_replaces_ours(outside):
    values = yaml.safe_dump({name: {"url": f"http://{name}.other/v1"} for name in outside})
    objects = render("production", values)
    assert objects["Deployment"].keys() == {"gateway", *BACKENDS} - set(outside)
    assert not any(components.keys() & outside for components in objects.values())
    env = chart_servers(objects)["gateway"].env
    assert {env[f"ETA_{n.upper()}_URL"] for n in outside} == {
        f"http://{n}.other/v1" for n in outside
    }


def test_another_releases_gateway_may_be_let_in_to_the_guards_only():
    peer = {"podSelector": {"matchLabels": {"app.kubernetes.io/instance": "other"}}}
    policies = render(values=json.dumps({"networkPolicy": {"guardsFrom": [peer]}}))["NetworkPolicy"]
    open_to_it = {name for name, p in policies.items() if peer in p["spec"]["ingress"][0]["from"]}
    assert open_to_it == {"clip", "reward"}


def test_each_component_takes_extra_volumes():
    extra = {
        "extraVolumes": [{"name": "mine", "configMap": {"name": "my-files"}}],
        "extraVolumeMounts": [{"name": "mine", "mountPath": "/mine"}],
    }
    values = json.dumps(dict.fromkeys(["gateway", *BACKENDS], extra))
    for deployment in render(values=values)["Deployment"].values():
        assert volume_at(deployment, "/mine")["configMap"] == {"name": "my-files"}
        assert volume_at(deployment, "/tmp")


def test_without_keys_the_gateway_needs_no_secret():
    objects = render(values="auth: {allowAnonymous: true}")
    assert [volume["name"] for volume in pod(objects["Deployment"]["gateway"])["volumes"]] == [
        "tmp"
    ]
    assert not chart_servers(objects)["gateway"].settings().has_keys


def test_replicas_are_left_to_an_autoscaler_and_a_budget_needs_two(objects):
    scalers = objects.get("ScaledObject", {})
    for name, deployment in objects["Deployment"].items():
        if scaler := scalers.get(name):
            assert scaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
            assert "replicas" not in deployment["spec"]
        fewest = scaler["spec"]["minReplicaCount"] if scaler else deployment["spec"]["replicas"]
        assert (name in objects.get("PodDisruptionBudget", {})) == (fewest > 1)


def test_only_the_gateway_may_reach_the_back_ends(objects):
    deployments = objects["Deployment"]
    assert objects["NetworkPolicy"].keys() == deployments.keys() - {"gateway"}
    for name, policy in objects["NetworkPolicy"].items():
        assert selected(policy["spec"]["podSelector"], deployments) == {name}
        [rule] = policy["spec"]["ingress"]
        ours, *scrapers = rule["from"]
        assert selected(ours["podSelector"], deployments) == {"gateway"}
        assert bool(scrapers) == ("ServiceMonitor" in objects)


def test_the_ingress_exposes_only_the_api():
    [rule] = render("production")["Ingress"]["gateway"]["spec"]["rules"]
    routes = {path["path"]: path["backend"]["service"]["name"] for path in rule["http"]["paths"]}
    assert routes == {"/v1": "eta-gateway"}


def test_services_are_private_and_balance_each_connection_anew(objects):
    for service in objects["Service"].values():
        assert not {"type", "clusterIP", "sessionAffinity"} & service["spec"].keys()


def test_the_monitor_finds_every_service_and_labels_it_as_the_rules_expect():
    objects = render("production")
    monitor, rules = (objects[kind]["monitoring"] for kind in ("ServiceMonitor", "PrometheusRule"))
    [endpoint] = monitor["spec"]["endpoints"]
    relabelled = {rule["targetLabel"]: rule for rule in endpoint["relabelings"]}
    assert relabelled["stack"]["replacement"] == "vlm/eta"
    [source] = relabelled["component"]["sourceLabels"]
    for name, service in objects["Service"].items():
        own = service["metadata"]["labels"]
        assert monitor["spec"]["selector"]["matchLabels"].items() <= own.items()
        assert service["spec"]["ports"][0]["name"] == endpoint["port"]
        discovered = {key.replace(".", "_").replace("/", "_"): own[key] for key in own}
        assert discovered[source.removeprefix("__meta_kubernetes_service_label_")] == name

    shared = ALERTS.read_text()
    assert rules["spec"] == yaml.safe_load(shared.replace('stack!=""', 'stack="vlm/eta"'))
    for each in (monitor, rules):
        assert each["metadata"]["labels"]["release"] == "kube-prometheus-stack"


@pytest.mark.parametrize("name", ["safety", "serving"])
def test_a_dashboard_reaches_grafanas_sidecar_unchanged(name):
    config_map = render("production")["ConfigMap"][f"dashboard-{name}"]
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == "1"
    [text] = config_map["data"].values()
    assert json.loads(text) == json.loads((CHART / f"files/dashboards/{name}.json").read_text())


def test_the_platform_can_choose_the_user():
    values = "podSecurityContext: {runAsUser: null, runAsGroup: null, fsGroup: null}"
    context = pod(render(values=values)["Deployment"]["worker"])["securityContext"]
    assert context["runAsNonRoot"]
    assert not {"runAsUser", "runAsGroup", "fsGroup"} & context.keys()


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("gateway: {replica: 3}", "replica"),
        ("image: {tag: latest}", "image/tag"),
        ("worker: {vllm: {image: vllm/vllm-openai}}", "vllm/image"),
        ("worker: {url: 'http://vllm:8000'}", "worker/url"),
        ("worker: {vllm: {gpuMemoryUtilization: 90}}", "gpuMemoryUtilization"),
        ("gateway: {settings: {RULE: or}}", "RULE"),
        ("gateway: {settings: {ETA_RULES: or}}", "ETA_RULES"),
        ("gateway: {policies: {web: {rules: or}}}", "rules"),
        ("gateway: {policies: {web: {on_flag: block}}}", "web/on_flag"),
        ("{auth: {allowAnonymous: true}, gateway: {policies: {web: {}}}}", "go by key name"),
        ("clip: {url: 'clip:8000'}", "clip/url"),
        ("gateway: {settings: {ETA_API_KEYS: secret}}", "auth.existingSecret sets it"),
        ("auth: {existingSecret: ''}", "Set auth.existingSecret"),
        ("modelCache: {offline: true}", "needs modelCache.existingClaim"),
        ("reward: {replicas: 2}", "cannot share a ReadWriteOnce claim"),
        ("gateway: {autoscaling: {enabled: true}}", "monitoring.prometheusUrl"),
        ("monitoring: {serviceMonitor: true}", "networkPolicy.metricsFrom"),
        ("networkPolicy: {metricsFrom: [{}]}", "metricsFrom"),
        ("ingress: {enabled: true}", "ingress.host"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(values, named):
    with pytest.raises(ToolError, match=named):
        render(values=values)
