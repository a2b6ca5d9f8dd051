"""What someone outside this repository does: one marked file in, a served kind out."""

import asyncio
import importlib
import io
import re
import shutil
import sys
import textwrap
import tomllib
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest

from deviceapi import errors
from deviceapi.manifests import from_manifest, to_manifest
from deviceapi.v1alpha1 import ObjectMeta
from deviceapi_client import Clientset, InformerFactory, Manager, ObjectKey
from deviceapi_fake import FakeClientset, FakeServer
from tests.support.commands import call
from tests.support.helpers import condition, statuses, until
from tests.support.processes import BIN, ROOT, refusal, run, run_async

PROTO = Path(__file__).with_name("widget.proto")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(PROTO, folder)
    done = run("device-codegen", "widget.proto", "--out", "widgets", cwd=folder)
    assert done.returncode == 0, done.stderr
    sys.path.append(str(folder))
    yield folder
    sys.path.remove(str(folder))


@pytest.fixture
def w(project):
    return importlib.import_module("widgets")


@pytest.fixture
def widget(w):
    fine = w.Part(grade=w.PartGrade.FINE, spare=w.Part())
    spec = w.WidgetSpec(
        colour=w.Colour.COLOUR_RED,
        size=w.WidgetSpecSize(metres=1.5),
        limit=0,
        margin=w.WidgetSpecSize(),
        parts=[fine, w.Part()],
        palette=[w.Colour.COLOUR_UNSET, w.Colour(7)],
        by_name={"a": fine, "empty": w.Part()},
        by_number={-5: w.Colour.COLOUR_RED},
        seen={"then": datetime(1960, 1, 1, 0, 0, 0, 500, tzinfo=UTC)},
        life=timedelta(seconds=-1.5),
        made_of=w.Part(),
        bytes=b"\xff",
        list=[2**64 - 1],
    )
    return w.Widget(metadata=ObjectMeta(name="one"), spec=spec)


def test_every_construct_survives_every_form(w, widget):
    assert w.Widget.parse(bytes(widget)) == widget == widget._copy()
    assert from_manifest(w.Widget, to_manifest(widget)) == widget
    assert w.WidgetSpec.parse(b"") == w.WidgetSpec(limit=None, margin=None, url=None)
    widget.spec.parts[0].grade = widget.spec.by_name["a"].grade = w.PartGrade.PLAIN
    assert w.Widget().load(io.BytesIO(bytes(widget))) == widget


async def test_its_list_has_a_length_and_can_be_iterated(project, widget):
    async with FakeClientset("--kind=widgets", gpus=0) as clientset:
        widgets = importlib.import_module("widgets.client").WidgetsV1Client(clientset).widgets()
        assert not await widgets.list()
        created = await widgets.create(widget)
        listed = await widgets.list()
    assert len(listed) == 1
    assert list(listed) == [created]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("colour", 1.5, "Widget.spec.colour must be of the type Colour, not the float 1.5"),
        ("limit", "3", "Widget.spec.limit must be of the type int | None, not the str '3'"),
        ("list", [1, -1], "Widget.spec.list[1]: Value out of range"),
        ("by_name", {"a": "fine"}, "Widget.spec.by_name['a'] must be of the type Part, not the str 'fine'"),
        ("by_number", {"a": 1}, "each key of Widget.spec.by_number must be of the type int, not the str 'a'"),
        ("life", 5, "Widget.spec.life must be of the type timedelta | None, not the int 5"),
        ("url", "there", "Widget.spec: url and made_of are both set"),
    ],
)
def test_a_field_that_cannot_be_sent_is_named(widget, field, value, message):
    setattr(widget.spec, field, value)
    with pytest.raises((TypeError, ValueError)) as raised:
        bytes(widget)
    assert str(raised.value).startswith(message)


async def test_our_server_serves_it_with_namespaces_informers_and_a_restart(project, processes, w, widget):
    client = importlib.import_module("widgets.client")
    server = await processes.fake("--kind=widgets", PYTHONPATH=str(project))
    async with Clientset(processes.target) as clientset, InformerFactory(clientset) as informers:
        typed = client.WidgetsV1Client(clientset)
        everywhere, in_a = client.WidgetsV1Informers(informers).widgets, informers.informer_for(w.Widget, namespace="a")
        await informers.wait_for_sync()
        for namespace in ("a", "b"):
            assert (await typed.widgets(namespace).create(widget)).spec == widget.spec
        await typed.widgets("a").set_condition("one", condition("Ready", True))
        patched = await clientset.resource(w.Widget).patch(
            ObjectKey("one", "a"), {"spec": {"madeOf": None, "url": "x"}}
        )
        assert patched.spec.url == "x"
        assert patched.spec.made_of is None
        assert patched.spec.parts == widget.spec.parts
        assert statuses(patched) == {"Ready": "True"}
        await until(lambda: in_a.lister.list() == [patched] == everywhere.lister.list(namespace="a"))
        assert [str(each.key) for each in everywhere.lister.list()] == ["a/one", "b/one"]
        with pytest.raises(errors.NotFound):
            await typed.widgets().get("one")
        with pytest.raises(errors.Unimplemented, match="does not define spin"):
            await typed.widgets("a").spin("one", w.Part())
        await typed.chassis.create(w.Chassis(metadata=ObjectMeta(name="frame")))
        assert [hasattr(typed.chassis, verb) for verb in ("update", "update_status", "delete")] == [True, False, False]

    for flags in ((), ("--kind=widgets",)):  # A start without the kind must not lose its objects.
        server.terminate()
        await server.ends()
        server = await processes.fake(*flags, PYTHONPATH=str(project))
    done = await run_async(
        "device-ctl", "--target", processes.target, "--kind=widgets", "get", "widgets", PYTHONPATH=str(project)
    )
    assert [line.split()[:3] for line in done.stdout.splitlines()[1:]] == [["a", "one", "True"], ["b", "one", "-"]]


async def test_the_fake_clientset_serves_it_under_a_binding_of_ones_own(project, w, widget):
    rules = """
        from deviceapi.errors import Invalid
        from widgets.server import WidgetBinding

        class Rules(WidgetBinding):
            def admit_create(self, proposed):
                if proposed.spec.limit > 9:
                    raise Invalid("spec.limit: at most 9")

        BINDINGS = [Rules()]
    """
    (project / "widget_rules.py").write_text(textwrap.dedent(rules))
    importlib.invalidate_caches()
    async with FakeClientset("--kind=widget_rules", objects=[widget]) as clientset:
        widgets = clientset.resource(w.Widget)
        assert (await widgets.get("one")).spec == widget.spec
        widget.metadata.name, widget.spec.limit = "two", 10
        with pytest.raises(errors.Invalid, match="at most 9"):
            await widgets.create(widget)
        widget.spec.url = "too"
        with pytest.raises(errors.Invalid, match="url and made_of are both set"):
            await widgets.create(widget)
        widget.spec.url = None
        for _ in range(40):
            widget.spec.made_of = w.Part(spare=widget.spec.made_of)
        with pytest.raises(errors.Invalid, match="limit of 32 levels"):
            await widgets.create(widget)


SPINNING = """
from deviceapi.errors import FailedPrecondition, Forbidden
from deviceapi.keys import ObjectKey
from widgets import wire
from widgets.server import WidgetBinding


class Spinning(WidgetBinding):
    def admit_update(self, current: wire.Widget, proposed: wire.Widget, *, blind: bool) -> None:
        if proposed.spec.parts != current.spec.parts:
            raise Forbidden("only spin adds parts")

    async def spin(self, key: ObjectKey, resource_version: str, input: wire.Part) -> wire.Widget:
        def add_part(widget: wire.Widget) -> None:
            widget.spec.parts.append(input)
            widget.metadata.uid = "forged"
            if len(widget.spec.parts) > self.objects.get(key).spec.limit:
                raise FailedPrecondition("it is full")

        return await self.objects.modify(key, add_part, resource_version)

    async def last_part(self, key: ObjectKey) -> wire.Part:
        return self.objects.get(key).spec.parts[-1]


BINDINGS = [Spinning()]
"""


@pytest.fixture
def spinning(project):
    (project / "spinning.py").write_text(SPINNING)
    importlib.invalidate_caches()
    return "--kind=spinning"


async def test_a_custom_method_reads_and_writes_its_own_object(spinning, w):
    typed = importlib.import_module("widgets.client").WidgetsV1Client
    one = w.Widget(metadata=ObjectMeta(name="one"), spec=w.WidgetSpec(limit=20))
    # One binding serves both servers, and each call must reach its own server's store.
    async with FakeClientset(spinning, objects=[one]) as clientset, FakeClientset(spinning, objects=[one]) as other:
        widgets = typed(clientset).widgets()
        created = await widgets.get("one")
        async with widgets.watch(resource_version=created.metadata.resource_version) as events:
            spun = await widgets.spin("one", w.Part(), resource_version=created.metadata.resource_version)
            assert (await anext(events)).object == spun
        assert spun.spec.parts == [w.Part()] == [await widgets.last_part("one")]
        assert spun.metadata.uid == created.metadata.uid
        assert spun.metadata.generation == 2

        with pytest.raises(errors.Conflict):
            await widgets.spin("one", w.Part(), resource_version=created.metadata.resource_version)
        with pytest.raises(errors.NotFound):
            await widgets.spin("two", w.Part())
        with pytest.raises(errors.Forbidden, match="only spin"):
            await widgets.patch("one", {"spec": {"parts": []}})

        await asyncio.gather(*(widgets.spin("one", w.Part()) for _ in range(19)))
        with pytest.raises(errors.FailedPrecondition, match="it is full"):
            await widgets.spin("one", w.Part())
        assert len((await widgets.get("one")).spec.parts) == 20
        assert (await typed(other).widgets().get("one")).spec.parts == []


async def test_a_custom_method_cannot_store_what_clients_could_not_read(spinning, w):
    deep = w.Part()
    for _ in range(30):  # Within the limit in a request, and past it in the object.
        deep = w.Part(spare=deep)
    one = w.Widget(metadata=ObjectMeta(name="one"), spec=w.WidgetSpec(limit=1))
    async with FakeClientset(spinning, objects=[one]) as clientset:
        with pytest.raises(errors.Invalid, match="limit of 32 levels"):
            await importlib.import_module("widgets.client").WidgetsV1Client(clientset).widgets().spin("one", deep)


@pytest.mark.skipif(not (BIN / "mypy").exists(), reason="needs the lint extra")
def test_the_generated_code_passes_strict_mypy_and_ruff(project, spinning):
    done = run("mypy", "--strict", f"--cache-dir={ROOT}/.mypy_cache", "widgets", "spinning.py", cwd=project)
    assert done.returncode == 0, done.stdout
    done = run("ruff", "check", "--config", ROOT / "pyproject.toml", "widgets", cwd=project)
    assert done.returncode == 0, done.stdout


def test_check_fails_on_stale_output_and_a_file_of_ones_own_is_never_overwritten(tmp_path):
    def generate(*flags):
        return call("device-codegen", *sorted(tmp_path.glob("*.proto")), "--out", "widgets", *flags, cwd=tmp_path)

    (proto := tmp_path / "widget.proto").write_text(PROTO.read_text())
    generate()
    proto.write_bytes(PROTO.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert generate("--check").returncode == 0
    proto.write_text(PROTO.read_text().replace("metres", "yards"))
    assert "stale: widgets/wire.py" in refusal(generate("--check"))
    (tmp_path / "widgets/client.py").write_text("mine = 1")
    assert "client.py was not written by device-codegen" in refusal(generate())
    assert "yards" not in (tmp_path / "widgets/_types.py").read_text()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("+genclient:nonNamespaced", "+genclient:clusterScoped", "unknown marker +genclient:clusterScoped"),
        ("skipVerbs=delete,patch", "onlyVerbs=get,fly", "unknown verb 'fly'"),
        ("// These hide Python's builtins.", "// +genclient", "belongs above a top-level message"),
        ("input=Part", "input=Nothing", "not a top-level message"),
        ("LastPart,output=Part", "LastPart", "needs an output"),
        ("method=Spin,input=Part", "method=AdmitCreate", "needs a CamelCase name of its own"),
        ("method=Spin,input=Part", "method=AddFinalizer", "needs a CamelCase name of its own"),
        ("query=LastPart,output=Part", "query=Objects,output=Part", "needs a CamelCase name of its own"),
        ("bytes bytes", "bytes from", "the name 'from' is taken"),
        (
            'google/protobuf/duration.proto";',
            'google/protobuf/duration.proto"; import "google/protobuf/any.proto";',
            "any.proto is not supported",
        ),
        ("WidgetStatus status = 3", "string note = 3", "move note into one"),
        ("example.widgets.v1;", "example.widgets;", "must end in its version"),
        ("Part spare", "Missing spare", '"Missing" is not defined'),
    ],
)
def test_what_cannot_be_generated_is_refused_with_its_file_and_line(tmp_path, old, new, cause):
    text = PROTO.read_text()
    (tmp_path / "widget.proto").write_text(text.replace(old, new))
    done = call("device-codegen", "widget.proto", "--out", "widgets", cwd=tmp_path)
    line = text[: text.index(old)].count("\n") + 1
    assert f"widget.proto:{line}:" in refusal(done)
    assert cause in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["widget.proto"]


async def test_an_informer_waits_until_its_kind_is_served_and_names_the_flag(project, processes, w, widget, caplog):
    async with Clientset(processes.target) as clientset, InformerFactory(clientset) as informers:
        informer, widgets = informers.informer_for(w.Widget), clientset.resource(w.Widget)
        for name in ("at-the-start", "midway"):
            caplog.clear()
            server = await processes.fake()
            await until(lambda: "--kind" in informer.statistics().problem)
            assert caplog.text.count("start the server with --kind") == 1
            widget.metadata.name = name
            with pytest.raises(errors.Unimplemented, match="--kind"):
                await widgets.create(widget)
            server.terminate()
            await server.ends()

            server = await processes.fake("--kind=widgets", PYTHONPATH=str(project))
            await until(lambda: informer.connected)
            created = await widgets.create(widget)
            await until(lambda created=created: created in informer.lister.list())
            server.terminate()
            await server.ends()


async def test_a_cluster_refuses_a_kind_of_ones_own_and_a_finalizer_at_once(device_cluster, w):
    with pytest.raises(ValueError, match="finalizer= on a Widget needs the node"):
        Manager("test", cluster=True).reconciler(w.Widget, finalizer="example.com/x")
    async with device_cluster.clientset() as clientset:
        with pytest.raises(errors.Unimplemented, match=r"needs the node's own socket.*record_event$"):
            await clientset.resource(w.Widget).wait_for("any", bool, timeout=30)


def test_a_file_saved_as_utf_16_is_refused_in_one_line(tmp_path):
    (tmp_path / "widget.proto").write_text(PROTO.read_text(), "utf-16")
    assert "save it as UTF-8" in refusal(call("device-codegen", "widget.proto", "--out", "widgets", cwd=tmp_path))


async def test_the_manuals_manifest_fits_its_kind(tmp_path):
    proto, manifest = re.findall(
        r"^```(?:proto|yaml)\n(.*?)^```", (ROOT / "docs/new-kinds.md").read_text(), re.M | re.S
    )
    (tmp_path / "reservation.proto").write_text(proto)
    await run_async("device-codegen", "reservation.proto", "--out", "reservations", cwd=tmp_path)
    async with FakeServer(f"--kind-descriptors={tmp_path}/reservations") as server:
        done = await run_async("device-ctl", "--target", server.target, "apply", "-f-", input=manifest)
    assert done.stdout == "reservation/tonight created\n", done.stderr


@pytest.mark.parametrize(
    ("text", "seconds"), [("10m", 600), ("1h30m", 5400), ("2d", 172_800), ("250ms", 0.25), ("90s", 90), ("-1.5s", -1.5)]
)
def test_a_manifest_takes_durations_as_people_write_them(w, text, seconds):
    part, span = {"spare": {"outages": [text]}}, timedelta(seconds=seconds)
    spec = from_manifest(w.Widget, {"spec": {"life": text, "parts": [part], "by_name": {"a": part}, "url": text}}).spec
    assert spec.life == span
    assert spec.url == text
    assert spec.parts[0].spare.outages == spec.by_name["a"].spare.outages == [span]


@pytest.mark.parametrize("life", ["10 minutes", "1h30x", "10M", "1w", "m", "", 600, "600", ["10m"]])
def test_a_manifests_wrong_duration_is_named(w, life):
    with pytest.raises(errors.Invalid, match=r"not a Widget: .*life"):
        from_manifest(w.Widget, {"spec": {"life": life}})


async def test_a_patch_may_hold_whatever_a_field_does(w, widget):
    then = datetime(2026, 1, 2, 3, 4, 5, 6, tzinfo=timezone(timedelta(hours=2)))
    async with FakeClientset("--kind=widgets", objects=[w.Widget(metadata=widget.metadata)], gpus=0) as clientset:
        widgets, spec = clientset.resource(w.Widget), widget.spec
        fields = {"colour": spec.colour, "life": spec.life, "bytes": spec.bytes, "parts": spec.parts}
        patched = await widgets.patch("one", {"spec": fields | {"seen": {"then": then}}})
        assert patched.spec == w.WidgetSpec(**fields, seen={"then": then})
        assert await widgets.patch("one", [{"op": "test", "path": "/spec/seen/then", "value": then}]) == patched
        with pytest.raises(errors.Invalid, match="no time zone"):
            await widgets.patch("one", {"spec": {"seen": {"then": then.replace(tzinfo=None)}}})


async def test_a_field_selector_takes_an_enum_by_name_or_number(w, widget):
    objects = [widget, w.Widget(metadata=ObjectMeta(name="two"))]
    async with FakeClientset("--kind=widgets", objects=objects, gpus=0) as clientset:
        widgets = clientset.resource(w.Widget)
        for selector, expected in (
            ("spec.colour=COLOUR_RED", ["one"]),
            ("spec.colour=1", ["one"]),
            ("spec.colour!=COLOUR_RED", ["two"]),
            ("spec.colour=COLOUR_UNSET", ["two"]),
        ):
            assert [each.metadata.name for each in (await widgets.list(field_selector=selector)).items] == expected
        with pytest.raises(errors.Invalid, match="cannot be 'RED'; use COLOUR_UNSET, COLOUR_RED"):
            await widgets.list(field_selector="spec.colour=RED")


def test_the_codegen_extra_brings_the_stubs_that_generated_code_imports(project):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert any("from google.protobuf" in stub.read_text() for stub in (project / "widgets").glob("*.pyi"))
    assert any(each.startswith("types-protobuf") for each in extras["codegen"])


def test_a_package_from_an_incompatible_generator_says_to_regenerate_it(project):
    program = "import deviceapi.runtime, deviceapi.v1alpha1; deviceapi.runtime.CODE_FORMAT += 1; import widgets"
    done = run("python", "-c", program, cwd=project)

    assert done.returncode == 1
    assert re.search(r"ImportError: .* regenerate it with the installed device-codegen\n$", done.stderr)
