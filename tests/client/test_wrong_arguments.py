import functools
import inspect
import re
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import get_args

import pytest

from deviceapi.conditions import is_condition_true
from deviceapi.errors import Conflict, Invalid
from deviceapi.health import Action, ActionName
from deviceapi.v1alpha1 import Condition, Gpu, GpuStatus, ObjectMeta
from deviceapi_client import (
    Clientset,
    Controller,
    InformerFactory,
    Interceptor,
    Manager,
    RateLimiter,
    Result,
    predicates,
)
from deviceapi_fake import FakeClientset, FakeKubelet, FakeServer
from tests.support.helpers import condition, plain_gpu, until
from tests.support.processes import BIN, ROOT, run

READY = condition("XReady", True)


async def reconcile(key):
    pass


def plain(key):
    pass


async def generator(key):
    yield


@pytest.fixture
async def given():
    async with FakeClientset(gpus=1) as clientset, InformerFactory(clientset) as informers:
        informer = informers.device_v1alpha1.gpus
        await informer.wait_for_sync()
        (gpu,) = informer.lister.list()
        yield SimpleNamespace(
            clientset=clientset,
            server=clientset.server,
            gpus=clientset.device_v1alpha1.gpus,
            informers=informers,
            informer=informer,
            lister=informer.lister,
            gpu=gpu,
            key=gpu.key,
        )


# Each is the start of the message, and the slip.
SLIPS = [
    ("name must be a str or an ObjectKey, not a Gpu; pass its .key", lambda g: g.gpus.set_condition(g.gpu, READY)),
    ("name must be a str or an ObjectKey, not the int 0", lambda g: g.gpus.get(0)),
    ("name must", lambda g: g.gpus.get(None)),
    ("name must", lambda g: g.gpus.delete(g.gpu)),
    ("name must", lambda g: g.gpus.events(g.gpu)),
    ("name must", lambda g: g.gpus.readings(g.gpu)),
    ("name must", lambda g: g.gpus.wait_for(g.gpu)),
    ("name must", lambda g: g.gpus.released(g.gpu).__aenter__()),
    ("name must", lambda g: g.lister.get(g.gpu)),
    ("label_selector must be a str such as 'pool=a', not a dict", lambda g: g.gpus.list(label_selector={"a": "b"})),
    ("label_selector must", lambda g: g.informers.informer_for(Gpu, label_selector={"a": "b"})),
    ("field_selector must", lambda g: g.lister.list(field_selector=["a=b"])),
    ("timeout must be a number of seconds, not a timedelta", lambda g: g.gpus.list(timeout=timedelta(seconds=1))),
    ("timeout must", lambda g: g.informer.wait_for_sync("1")),
    ("resource_version must", lambda g: g.gpus.watch(resource_version=1)),
    ("resource_version must", lambda g: g.gpus.clear_fault(g.key, resource_version=1)),
    ("resource_version must", lambda g: g.gpus.update(g.gpu, resource_version=1)),
    ("uid must", lambda g: g.gpus.delete(g.key, uid=1)),
    ("obj must be a Gpu, not an ObjectKey", lambda g: g.gpus.update(g.key)),
    ("condition must", lambda g: g.gpus.set_condition(g.key, "XReady")),
    ("expires_after must", lambda g: g.gpus.set_condition(g.key, READY, expires_after="5m")),
    ("type must", lambda g: g.gpus.remove_condition(g.key, READY)),
    ("type must", lambda g: is_condition_true(g.gpu, READY)),
    ("patch must", lambda g: g.gpus.patch(g.key, "{}")),
    ("finalizer must", lambda g: g.gpus.remove_finalizer(g.key, ["a/b"])),
    ("since must", lambda g: g.gpus.events(g.key, since="1h")),
    ("input must be of the type ReleaseTerms", lambda g: g.gpus.begin_release(g.key, READY)),
    ("predicate must", lambda g: g.gpus.wait_for(g.key, "Ready")),
    ("status must", lambda g: g.gpus.wait_for(g.key, condition="Ready", status=True)),
    ("kind must", lambda g: g.clientset.resource("Gpu")),
    ("Condition.status must", lambda g: g.gpus.set_condition(g.key, Condition(type="A", status=False))),
    ("Condition.message must", lambda g: g.gpus.set_condition(g.key, condition("A", True, message=OSError()))),
    ("EventNote.message must", lambda g: g.gpus.record_event(g.key, reason="A", message=OSError())),
    ("Gpu.metadata.labels['n'] must be of the type str, not the int 1", lambda g: g.gpus.create(plain_gpu("a", n=1))),
    ("Gpu.metadata must be of the type ObjectMeta", lambda g: g.gpus.create(Gpu(metadata={"name": "a"}))),
    ("Gpu.spec must be of the type GpuSpec", lambda g: g.gpus.create(Gpu(spec=GpuStatus()))),
    ("Gpu.metadata.finalizers must", lambda g: g.gpus.create(Gpu(metadata=ObjectMeta(name="a", finalizers="hold")))),
    ("Gpu.status.conditions[1].reason must", lambda g: bytes(plain_gpu("a", "", [READY, Condition(reason=1)]))),
    ("target must", lambda g: Clientset(g.server)),
    ("each of interceptors must", lambda g: Clientset(interceptors=[Interceptor])),
    ("clientset must", lambda g: InformerFactory(g.gpus)),
    ("on_update must be a function of (old, new)", lambda g: g.informer.add_event_handler(on_update=plain)),
    ("on_add must", lambda g: g.informer.add_event_handler(on_add=[])),
    ("function is never awaited", lambda g: g.informer.add_indexer("a", reconcile)),
    ("reconcile must be an async function; define plain with 'async def'", lambda g: Controller(plain, g.informer)),
    ("reconcile must be an async", lambda g: Controller(functools.partial(plain), g.informer)),
    ("reconcile must return its result", lambda g: Controller(generator, g.informer)),
    ("reconcile must be a function of (key)", lambda g: Controller(g.informer, reconcile)),
    ("informer must", lambda g: Controller(reconcile, g.gpus)),
    ("workers must", lambda g: Controller(reconcile, g.informer, workers="4")),
    ("predicates must be a list", lambda g: Controller(reconcile, g.informer, predicates=predicates.labels_changed)),
    ("predicates[0] must be a function of (old, new)", lambda g: Controller(reconcile, g.informer, predicates=[plain])),
    ("keys is never awaited", lambda g: Controller(reconcile, g.informer).watch(g.informer, reconcile)),
    ("each of predicates must", lambda g: Manager("a").reconciler(Gpu, predicates=[plain])(reconcile)),
    ("each function in watches is never awaited", lambda g: Manager("a").reconciler(Gpu, watches={Gpu: reconcile})),
    ("key must", lambda g: Controller(reconcile, g.informer).enqueue(g.gpu)),
    ("each of types must", lambda g: predicates.condition_changed(["Ready"])),
    ("requeue_after must", lambda g: Result(requeue_after="60")),
    ("max_delay must", lambda g: RateLimiter(max_delay=timedelta(seconds=1))),
    ("each of flags must", lambda g: FakeServer(4)),
    ("gpu must", lambda g: g.server.lose_gpu(g.gpu)),
    ("code must", lambda g: g.server.inject_xid(0, "79")),
    ("profiles must be a list", lambda g: g.server.set_mig_devices(0, "1g.5gb")),
    ("pids must be a list", lambda g: g.server.set_processes(0, 1234)),
    ("verb must", lambda g: g.server.fail_calls(Conflict("stale"))),
    ("error must", lambda g: g.server.fail_calls("get", Conflict)),
    ("seconds must", lambda g: g.server.run_for("5m")),
    ("by must", lambda g: g.server.clock.advance("5m")),
    ("reactor must", lambda g: g.clientset.add_reactor("get", Conflict("stale"))),
    ("device_ids must be a list", lambda g: FakeKubelet("unused").admit("a", device_ids="GPU-1")),
]


async def test_each_slip_fails_at_once_and_names_its_argument(given):
    async def attempt(slip):
        if inspect.isawaitable(result := slip(given)):
            await result

    for message, slip in SLIPS:
        with pytest.raises(TypeError, match=rf"(^|: ){re.escape(message)}") as raised:
            await attempt(slip)
        assert isinstance(raised.value, Invalid)


async def test_a_field_of_the_right_type_with_a_bad_value_is_named_too(given):
    naive = condition("A", True, expire_time=datetime(2030, 1, 1))  # noqa: DTZ001
    with pytest.raises(Invalid, match=r"Condition\.expire_time: the time .* has no time zone"):
        await given.gpus.set_condition(given.key, naive)


async def test_whatever_returns_a_coroutine_may_be_a_reconcile_function(given):
    seen = []

    async def note(label, key):
        seen.append(label)

    @functools.wraps(note)
    def decorated(key):
        return note("decorated", key)

    for function in (lambda key: note("lambda", key), functools.partial(note, "partial"), decorated):
        async with Controller(function, given.informer) as controller:
            await until(lambda: controller.statistics().is_idle)
    assert seen == ["lambda", "partial", "decorated"]


async def test_plain_strings_outside_the_vocabulary_still_work(given):
    verdict = Condition(type="XReady", status=str(1 > 2), recommended_action="REPLACE_VM")
    gpu = await given.gpus.set_condition(given.key, verdict)
    assert gpu.status.recommended_action == "REPLACE_VM"
    assert Gpu.from_json(gpu.to_json()) == gpu


def test_the_type_of_actions_has_every_action():
    assert set(get_args(ActionName)) == {"", *Action}


TYPED_SAMPLE = """
from deviceapi.health import Action, findings, recommended_action
from deviceapi.v1alpha1 import Condition, Gpu
from deviceapi_client import Clientset, GpuClient


async def sample(clientset: Clientset, gpus: GpuClient, gpu: Gpu, ok: bool) -> None:
    Condition(type="XReady", status="False", recommended_action="COMPONENT_RESET")
    Condition(type="XReady", status="True" if ok else "False", recommended_action=Action.RESTART_BM)
    Condition(status=gpu.status.conditions[0].status, recommended_action=recommended_action(gpu))
    print(gpu.status.recommended_action == "RESTART_BM", gpu.status.recommended_action == Action.NONE)
    await gpus.wait_for(gpu.key, condition="Ready", status="Unknown")
    listed = await gpus.list()
    print(len(listed), listed[0].spec.uuid, [each.spec.uuid for each in await clientset.resource(Gpu).list()])
    await (await Clientset().open()).close()

    Condition(type="XReady", status="false")  # wrong
    Condition(type="XReady", status=False)  # wrong
    Condition(type="XReady", recommended_action="COMPONENT_RESTE")  # wrong
    gpu.status.recommended_action = "RESTART"  # wrong
    print(gpu.status.conditions[0].status == "Flase")  # wrong
    print(gpu.status.recommended_action == "RESTART_MB")  # wrong
    print(findings(gpu)[0].action == "RESET")  # wrong
    await gpus.wait_for(gpu.key, condition="Ready", status="true")  # wrong
    await gpus.record_event(gpu.key, reason="Hot", severity="Warn")  # wrong
    print([each.spec.uid for each in listed])  # wrong
"""


@pytest.mark.skipif(not (BIN / "mypy").exists(), reason="needs the lint extra")
def test_mypy_catches_a_misspelt_word_and_passes_a_correct_one():
    done = run("mypy", "--config-file=", "--strict", "-c", TYPED_SAMPLE, cwd=ROOT)
    wrong = {number for number, line in enumerate(TYPED_SAMPLE.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"^<string>:(\d+): error", done.stdout, re.MULTILINE))) == wrong, done.stdout
