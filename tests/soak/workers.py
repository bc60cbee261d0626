"""Choosing operations, and judging their failures: one that no fault explains fails the soak."""

import contextlib

import trio

import qsbx
from tests.support import guests

from . import faults, operations
from .model import SURVEY
from .operations import OPERATIONS

_HUNG_SECONDS = 300
_NEVER_EXCUSED = (qsbx.ProtocolError, qsbx.InvalidOption, qsbx.CommandFailed, qsbx.StorageError)


async def work_until(scene, deadline):
    last = None
    while trio.current_time() < deadline:
        await trio.lowlevel.checkpoint()
        (operation,) = scene.random.choices(list(OPERATIONS), [w for w, _ in OPERATIONS.values()])
        suits = OPERATIONS[operation][1]
        if free := [each for each in scene.subjects if not each.busy and suits(scene, each)]:
            if last not in free or scene.random.random() < 0.25:
                last = scene.random.choice(free)
            if operation is operations.create:
                last = scene.add(elsewhere=scene.random.random() < 0.75)
            await perform(scene, operation, last)


async def perform(scene, operation, subject):
    """Do an operation. If a fault has reached the subject, check on it instead."""
    with _holding(scene, subject):
        if subject.faults and operation is not operations.create and _is_due(scene, subject):
            await _recover(scene, subject)
            return
        scene.note(subject.name, operation.__name__)
        changes = scene.store_changes
        try:
            await operation(scene, subject)
        except qsbx.Error as error:
            _excuse(scene, subject, error, changes)
            await _recover(scene, subject)
        else:
            scene.counts[operation.__name__] += 1


async def finish(scene, subject):
    """Check a subject for the last time, as the store has it if it is there, and destroy it."""
    if subject.faults:
        with _holding(scene, subject):
            await _recover(scene, subject)
    if subject in scene.subjects:
        if subject.stopped:
            await perform(scene, operations.start, subject)
        ending = operations.recover_elsewhere if subject.persistent else operations.destroy
        await perform(scene, ending, subject)


def _is_due(scene, subject):
    """While the disk is filling, operations go ahead, so that they meet it."""
    filling = scene.ongoing in (faults.LOW_DISK, faults.FULL_DISK)
    return not (filling and subject.faults == [scene.ongoing] and subject.sb is not None)


@contextlib.contextmanager
def _holding(scene, subject):
    subject.busy, scene.held_since[subject.name] = True, trio.current_time()
    try:
        with trio.fail_after(_HUNG_SECONDS):
            yield
    except Exception as error:
        error.add_note(scene.evidence(subject))
        raise
    finally:
        subject.busy = False
        del scene.held_since[subject.name]


def _excuse(scene, subject, error, changes):
    scene.note(subject.name, f"{type(error).__name__}: {error.message}")
    if isinstance(error, qsbx.StoreUnavailable):
        if not scene.had_outage(changes):
            raise error
        subject.faults.append(faults.CUT_STORE)
    elif not subject.faults or isinstance(error, _NEVER_EXCUSED):
        raise error
    scene.counts["calls that a fault failed"] += 1


async def _recover(scene, subject):
    """Bring a subject back after its faults, and check that it has lost nothing that it may not."""
    failed_after = None
    while True:
        await scene.wait_calm()
        seen, changes = len(subject.faults), scene.store_changes
        scene.note(subject.name, "recover")
        try:
            await _examine(scene, subject)
        except qsbx.Error as error:
            # The owner may not have noticed the last fault until this call, but by now it has.
            if failed_after == len(subject.faults) and changes == scene.store_changes:
                raise
            _excuse(scene, subject, error, changes)
            failed_after = seen
        else:
            if len(subject.faults) == seen:
                subject.faults.clear()
                scene.counts["recoveries"] += 1
                return


async def _examine(scene, subject):
    if subject.sb is None or subject.doomed:
        try:
            subject.sb = await scene.host.get(subject.name)
        except qsbx.NotFound:
            scene.subjects.remove(subject)
            return
        subject.doomed = False
    info = await subject.sb.info()
    subject.persistent = info.persistent
    subject.elsewhere = guests.manifest(scene.home, subject.sb)["owner"] != scene.owner
    candidates = [subject.contents, *filter(None, [subject.alternative])]
    if _may_have_crashed(subject, info):
        for contents in candidates:
            contents.crash()
    else:
        assert subject.stopped or info.state not in ("stopped", "failed"), info.reason
    if subject.stopped or info.state in ("stopped", "failed"):
        await subject.sb.start()
    survey = (await subject.sb.run(SURVEY, check=True)).stdout
    differences = [contents.differences(survey) for contents in candidates]
    assert {} in differences
    if len(candidates) > 1:  # They may look alike, and differ in what is synced.
        await subject.sb.restore(subject.checkpoint[0])
        subject.contents, subject.alternative = subject.checkpoint[1].copy(), None
    subject.stopped = False


def _may_have_crashed(subject, info):
    filled = {faults.LOW_DISK, faults.FULL_DISK} & set(subject.faults)
    # A reason that the full disk could not take is lost with its owner.
    unrecorded = {faults.FULL_DISK, faults.KILLED_OWNER} <= set(subject.faults)
    starved = filled and info.state == "failed" and ("disk" in info.reason or unrecorded)
    return starved or faults.KILLED_QEMU in subject.faults
