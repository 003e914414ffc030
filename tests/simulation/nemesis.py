"""The things that go wrong. A seed picks a few of them, so that rare ones get their turn."""

from tests.simulation.destinations import Learner, Remote
from tests.simulation.trainer import MOMENTS, Trainer

MISHAPS, DETOURS, TRAINING_MISHAPS = [], [], []
_WRITING = ("open", "write", "sync", "sync_directory", "rename", "unlink")


def mishap(function):
    MISHAPS.append(function)
    return function


def detour(function):
    """A mishap that gives a writer's records a second way. Only some worlds have these."""
    DETOURS.append(function)
    return function


def training_mishap(function):
    """Only for worlds that have a trainer."""
    TRAINING_MISHAPS.append(function)
    return function


def _for_a_while(world, target, name, value, normal):
    setattr(target, name, value)
    world.loop.call_later(world.random.uniform(0.1, 3), setattr, target, name, normal)


def _arm(node, random, operation=None, suffix="", within=3):
    """Crash a few disk operations after the next one of this kind."""
    node.fuse = (operation, suffix), random.randint(0, within), random.random() < 0.7


@mishap
def crash(world, node, random):
    node.crash(power=random.random() < 0.7)


@mishap
def crash_between_disk_operations(world, node, random):
    _arm(node, random, random.choice(_WRITING))


@mishap
def crash_in_a_commit(world, node, random):
    _arm(node, random, "rename", ".tmp", within=6)


@mishap
def crash_during_recovery(world, node, random):
    crash(world, node, random)
    _arm(node, random, within=30)


@mishap
def power_cut_as_an_ack_arrives(world, node, random):
    node.crash_on_ack = True


@mishap
def reconnect_during_a_slow_sync(world, node, random):
    _for_a_while(world, node, "disk_is_slow", True, False)
    for moment in (0.2, 0.4, 0.6):
        world.loop.call_later(moment, world.network.cut, node.address)
    world.loop.call_later(0.2, power_cut_as_an_ack_arrives, world, node, random)


@mishap
def crash_in_a_reclaim(world, node, random):
    _arm(node, random, "unlink", ".segment")


@mishap
def lose_acks_then_crash_in_a_reclaim(world, node, random):
    world.network.mute.add(node.address)
    world.loop.call_later(2, world.network.mute.discard, node.address)
    _arm(node, random, "unlink", ".segment", within=2)


@mishap
def lose_acks_then_crash_as_a_drain_ends(world, node, random):
    def end():
        drain(world, node, random)
        _arm(node, random, "open", "checkpoint.tmp", within=2)

    world.network.mute.add(node.address)
    world.loop.call_later(1.5, world.network.mute.discard, node.address)
    world.loop.call_later(0.3, end)


@mishap
def drain(world, node, random):
    if node.collector and not world.calm:
        node.process.call(node.collector.stop)
        if random.random() < 0.3:  # a second signal
            node.process.call_at(world.loop.now + random.random(), node.collector.stop)


@mishap
def pause(world, node, random):
    process = random.choice([node.process, *(actor.process for actor in world.actors)])
    process.pause()
    world.loop.call_later(random.uniform(0.1, 7), process.resume)


@mishap
def fill_the_disk(world, node, random):
    _for_a_while(
        world, node.disk, "capacity", node.disk.root.size() + random.randint(0, 3000), None
    )


@mishap
def io_errors(world, node, random):
    _for_a_while(world, node.disk, "error_rate", random.choice((0.02, 0.2)), 0)


@mishap
def failed_syncs(world, node, random):
    _for_a_while(world, node.disk, "sync_failure_rate", random.choice((0.05, 0.3)), 0)


@mishap
def bad_network(world, node, random):
    for name in random.sample(("loss", "repeats", "reordering", "delay"), 2):
        normal = 0.001 if name == "delay" else 0
        _for_a_while(world, world.network, name, random.choice((0.05, 0.4)), normal)


@mishap
def break_connections(world, node, random):
    world.network.cut()


@mishap
def lose_acks(world, node, random):
    address = random.choice((node.address, "learner"))
    world.network.mute.add(address)
    world.loop.call_later(random.uniform(0.1, 3), world.network.mute.discard, address)


@mishap
def jump_the_clock(world, node, random):
    world.skew = random.choice((-1, 1)) * random.choice((1, 3600, 1e9))


@mishap
def kill_an_actor(world, node, random):
    world.replace_actor(random.randrange(len(world.actors)))


@mishap
def trouble_a_sink(world, node, random):
    destination = random.choice(node.destinations)
    if isinstance(destination, Learner | Trainer):
        destination.restart()
    elif isinstance(destination, Remote) and random.random() < 0.5:
        destination.stalled_until = world.loop.now + random.uniform(1, 10)
    elif isinstance(destination, Remote):
        _for_a_while(world, destination, "trouble", 0.3, 0)


@mishap
def crash_in_a_commit_of_annotations(world, node, random):
    _arm(node, random, "rename", "_annotations/*.tmp", within=12)


@mishap
def reload(world, node, random):
    destination = random.choice(node.destinations)
    if destination.kind == "visitor":
        node.absent ^= {destination}
        destination.owed_since = None
    elif random.random() < 0.5:
        destination.move()
    else:
        destination.edition += 1
    node.reload()


@detour
def move_an_actor(world, node, random):
    """To another collector, or past its relay."""
    random.choice(world.actors).channel.move(node.address)


@detour
def take_over_the_address_and_folders(world, node, random):
    """By a collector with an empty spool, or by one that was here before."""
    is_new = len(node.spools) < 3 and random.random() < 0.6
    node.switch_to(node.add_spool(copy=False) if is_new else random.choice(list(node.spools)))


@detour
def restore_the_spool_from_a_copy(world, node, random):
    def restore(copy):
        if not world.calm:
            node.switch_to(copy)

    if len(node.spools) < 3:
        world.loop.call_later(random.uniform(0.2, 3), restore, node.add_spool(copy=True))


@training_mishap
def kill_the_trainer(world, node, random):
    world.trainer.restart(power=random.random() < 0.5)


@training_mishap
def kill_the_trainer_in_a_checkpoint(world, node, random):
    world.trainer.fuse = random.choice(MOMENTS), lambda: kill_the_trainer(world, node, random)


@training_mishap
def crash_in_the_trainers_checkpoint(world, node, random):
    """The trainer goes on. It dies a little later, with what it knows of that commit."""

    def blow():
        crash(world, world.nodes[0], random)
        world.trainer.fuse = random.choice(MOMENTS), lambda: kill_the_trainer(world, node, random)

    world.trainer.fuse = random.choice(("sent", "committed", "committed")), blow


@training_mishap
def pause_the_trainer(world, node, random):
    world.trainer.process.pause()
    world.loop.call_later(random.uniform(0.1, 7), world.trainer.process.resume)


def heal(world):
    world.network.heal()
    if world.trainer:
        world.trainer.fuse = None
    for node in world.nodes:
        node.fuse, node.crash_on_ack = None, False
        node.disk.capacity, node.disk.error_rate, node.disk.sync_failure_rate = None, 0, 0
        if node.absent:  # a sink that is gone keeps its backlog, and so the spool, until it is back
            node.absent = set()
            node.reload()
