import pytest

from deviceapi_server.config.flags import build_parser, with_two_dashes
from deviceapi_server.config.load import Sources, load
from deviceapi_server.config.sharing import Sharing, SharingRule
from deviceapi_server.system.errors import SetupError
from tests.support.processes import refusal, run

FILE = """\
version: v1
flags:
  migStrategy: mixed
  gdsEnabled: true
  gdrcopyEnabled: true
  gfd: {oneshot: false}
  plugin:
    deviceListStrategy: [envvar, cdi-cri]
    deviceIDStrategy: index
sharing:
  timeSlicing:
    resources:
    - name: gpu
      replicas: 4
imex: {}
"""


@pytest.fixture
def configure(tmp_path):
    def configure(*flags, file=None, **variables):
        if file is not None:
            (tmp_path / "c.yaml").write_bytes(file if isinstance(file, bytes) else file.encode())
            variables["CONFIG_FILE"] = str(tmp_path / "c.yaml")
        return load(Sources(vars(build_parser("x", "", {}, exits=False).parse_args(with_two_dashes(flags))), variables))

    return configure


def test_a_flag_beats_a_variable_and_a_variable_beats_the_file(configure):
    loaded = configure(
        "--mig-strategy=none", file=FILE, MIG_STRATEGY="single", DEVICE_ID_STRATEGY="uuid", GDS_ENABLED=""
    )
    settings = loaded.settings
    assert settings.mig_strategy == "none"
    assert settings.device_id_strategy == "uuid"
    assert settings.bundled_auxiliaries == ["gdrcopy"]
    assert settings.sharing == Sharing((SharingRule("nvidia.com/gpu", 4, "nvidia.com/gpu"),))
    assert loaded.warnings == []
    assert [
        loaded.origins[name].split(" in ")[0] for name in ("mig_strategy", "gds_enabled", "gdrcopy_enabled", "dev_root")
    ] == [
        "the command line",
        "the variable GDS_ENABLED",
        "flags.gdrcopyEnabled",
        "the default",
    ]


def test_gos_spellings_and_nvidias_aliases(configure):
    settings = configure(
        *("-gds-enabled", "--mofed-enabled=T", "--fail-on-init-error=0", "--nvidia-driver-root", "/run/nvidia/driver/"),
        *("--device-list-strategy=envvar, cdi-cri", "-device-list-strategy", "volume-mounts"),
        NVIDIA_CTK_PATH="/opt/hook",
        CONTAINER_DRIVER_ROOT="/host",
        MIG_STRATEGY="",
        KUBELET_SOCKET="",
    ).settings
    assert settings.bundled_auxiliaries == ["gds", "mofed"]
    assert settings.fail_on_init_error is False
    assert settings.device_list_strategies == ("envvar", "cdi-cri", "volume-mounts")
    assert settings.host_dev_root == "/run/nvidia/driver"
    assert settings.cdi_hook_path == "/opt/hook"
    assert settings.container_driver_root == "/host"
    assert settings.mig_strategy == "none"
    assert settings.kubelet_socket is None


@pytest.mark.parametrize(
    "saved",
    [
        ("\ufeff---\n" + FILE).replace("\n", "\r\n"),
        FILE.encode("utf-16"),
        FILE.replace("deviceIDStrategy", "deviceIdStrategy").replace("true", '"true"').replace("4", '"4"'),
        FILE.replace("[envvar, cdi-cri]", "envvar,cdi-cri"),
        '{\n\t"flags": {"migStrategy": "mixed", "gdsEnabled": true, "gdrcopyEnabled": true, "nvidiaDevRoot": null,'
        '"plugin": {"deviceListStrategy": ["envvar", "cdi-cri"], "deviceIDStrategy": "index"}},\n'
        '\t"sharing": {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 4, "devices": "all"}]}}}',
    ],
    ids=range(5),
)
def test_a_file_reads_the_same_however_it_was_saved(configure, saved):
    assert configure(file=saved) == configure(file=FILE)


def test_a_config_maps_symlinks_are_followed(configure, tmp_path):
    (tmp_path / "..2026").mkdir()
    (tmp_path / "..2026/any").write_text(FILE)
    (tmp_path / "..data").symlink_to("..2026")
    (tmp_path / "any").symlink_to("..data/any")
    assert configure(f"--config-file={tmp_path}/any").settings.mig_strategy == "mixed"


@pytest.mark.parametrize(
    ("flags", "inputs", "message"),
    [
        (
            (),
            {"MIG_STRATEGY": "both"},
            r"--mig-strategy \(from the variable MIG_STRATEGY\): 'both' is not one of none, single, mixed",
        ),
        (("--node-name=caf\udce9",), {}, "node-name.*is not UTF-8"),
        (("--gds-enabled=yes",), {}, r"from the command line\): 'yes' is not true or false"),
        (
            (),
            {"file": "flags: {plugin: {deviceIDStrategy: name}}"},
            r"from flags\.plugin\.deviceIDStrategy in .*uuid, index",
        ),
        ((), {"file": "flags: {plugin: {deviceListStrategy: []}}"}, "name at least one"),
        ((), {"file": "flags: {migStrategy: [a]}"}, "a single value, not a list"),
        ((), {"file": "version: v2"}, "'v2' is unknown"),
        ((), {"file": "flags: yes"}, "flags must be a mapping"),
        ((), {"file": "a: 1\n---\nb: 2"}, "2 documents"),
        ((), {"file": "kind: ConfigMap\ndata: {}"}, "a whole ConfigMap"),
        ((), {"file": FILE.replace("4", "1")}, r"sharing\.timeSlicing\.resources\[0\]\.replicas: Expected `int` >= 2"),
        ((), {"file": FILE.replace("name: gpu", "name: amd.com/gpu")}, "is not a resource's name"),
        ((), {"file": "sharing: {mps: {renameByDefault: true}}"}, "missing required field `resources`"),
        ((), {"file": FILE.replace("timeSlicing", "mps")}, "mixed cannot be used with MPS"),
        (("--mig-strategy=none",), {"file": FILE.replace("timeSlicing", "mps")}, "needs --mps-root"),
        (("--config-file=/no/such",), {}, "cannot read /no/such"),
        (("--cdi-annotation-prefix=cdi.k8s.io/a/",), {}, "no valid annotation key"),
        (("--nvidia-cdi-hook-path=hook",), {}, "not an absolute path"),
        (("--imex-channel-ids=1",), {}, "only IMEX channel on offer is 0"),
        (("--device-discovery-strategy=tegra",), {}, "Tegra is not supported"),
        (("--auxiliary-resources=rdma",), {}, "gdrcopy, gds, mofed"),
        (("--readiness-gates=Ready",), {}, "the server's own condition"),
        (("--bind-address=:8080",), {}, "not a Unix socket address"),
        (("--bind-address=/var/lib/kubelet/device-plugins/a.sock",), {}, "the kubelet deletes every socket"),
        (("--datastore-endpoint=etcd://x",), {}, "neither memory nor sqlite"),
        (("--metrics-bind-address=9400",), {}, "HOST:PORT"),
        (("--socket-group=no such",), {}, "there is no group"),
    ],
)
def test_an_invalid_setting_is_named_with_its_origin(configure, flags, inputs, message):
    with pytest.raises(SetupError, match=message):
        configure(*flags, **inputs)


@pytest.mark.parametrize(
    ("inputs", "warning"),
    [
        (
            {"file": "flags: {renameByDefault: true}"},
            "'flags.renameByDefault' is unknown and ignored; did you mean "
            "sharing.mps.renameByDefault or sharing.timeSlicing.renameByDefault?",
        ),
        ({"file": "flags: {passDeviceSpecs: true}"}, "did you mean flags.plugin.passDeviceSpecs?"),
        ({"file": "flags: {migStrategi: none}"}, "did you mean flags.migStrategy?"),
        ({"file": FILE.replace("replicas: 4", "replicas: 4\n      rename: x")}, "resources[0].rename is ignored"),
        ({"file": "version: v1\nversion: v1"}, "given twice"),
        ({"DP_DISABLE_HEALTHCHECKS": "48,junk"}, "'junk' is neither an Xid's number nor all"),
        ({"GDS_ENABLED": "true", "DEVICE_API_AUXILIARY_RESOURCES": "gds"}, "only pods that request nvidia.com/gds"),
    ],
)
def test_what_is_ignored_is_warned_of(configure, inputs, warning):
    (given,) = configure(**inputs).warnings
    assert warning in given


def test_check_config_prints_origins_and_fails_on_a_warning(tmp_path):
    (path := tmp_path / "c.yaml").write_text(FILE)
    done = run("device-apiserver", "--check-config", f"--config-file={path}")
    assert done.returncode == 0
    assert ["mig-strategy", "mixed", "flags.migStrategy", "in", str(path)] in [
        line.split() for line in done.stdout.splitlines()
    ]
    path.write_text("version: v1\nsharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}")
    shown = run("device-apiserver", "--check-config", f"--config-file={path}").stdout
    assert "time-slicing: nvidia.com/gpu x4" in shown
    assert "()" not in shown
    path.write_text(FILE + "surprise: 1")
    assert "'surprise' is unknown" in refusal(run("device-apiserver", "--check-config", f"--config-file={path}"))


def per_gpu(devices, method="timeSlicing"):
    entry = f"{{name: 4090, replicas: 2, rename: part, devices: {devices}}}"
    return f"flags: {{perGpuResources: true}}\nsharing: {{{method}: {{resources: [{entry}]}}}}\n"


def test_unquoted_addresses_are_no_numbers_in_base_60(configure):
    file = "flags:\n  excludeGpus:\n  - 0000:17:00.0\n  - 00000000:41:00.0\n"
    assert configure(file=file).settings.excluded_gpus == ("0000:17:00.0", "0000:41:00.0")
    assert configure(file=per_gpu("[1:0, 2]")).settings.sharing.rules[0].devices == ("1:0", "2")


def test_a_count_may_be_in_quotes_and_a_name_a_number(configure):
    settings = configure(file=per_gpu('"2"') + "resources: {gpus: [{pattern: '*4090', name: 4090}]}").settings
    assert settings.sharing.rules == (SharingRule("nvidia.com/4090", 2, "nvidia.com/part", 2),)
    assert settings.naming.gpus[0].resource == "nvidia.com/4090"


@pytest.mark.parametrize("pattern", ["*A100*", "*A100", "*"])
def test_an_unquoted_pattern_gets_a_hint(configure, pattern):
    with pytest.raises(SetupError, match=r"line 3.*put a value that starts with \* in quotes"):
        configure(file=f"resources:\n  gpus:\n  - pattern: {pattern}\n    name: a100\n")


def test_mps_takes_a_list_of_devices_and_no_count(configure):
    assert configure("--mps-root=/mps", file=per_gpu("[2]", "mps")).settings.sharing.rules[0].devices == ("2",)
    with pytest.raises(SetupError, match=r"sharing\.mps\.resources\[0\]\.devices: MPS takes no count"):
        configure("--mps-root=/mps", file=per_gpu("2", "mps"))
