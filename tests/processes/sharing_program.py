"""`python sharing_program.py LIBRARY START_METHOD SCENARIO` prints what it saw, as JSON."""

import importlib
import json
import multiprocessing
import os
import resource
import sys
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np

lib = importlib.import_module(sys.argv[1])
context = multiprocessing.get_context(sys.argv[2])


class Tagged(lib.Tensor):
    pass


def finish(target, *args):
    (process := context.Process(target=target, args=args)).start()
    process.join()
    assert process.exitcode == 0


def add_one(*tensors):
    for x in tensors:
        x.data.add_(1)


def echo(inbox, outbox):
    while (x := inbox.get()) is not None:
        add_one(x)
        outbox.put(x)


def train(model):
    model(lib.ones(2)).sum().backward()
    lib.optim.SGD(model.parameters(), 1.0).step()


def through_queues(make):
    inbox, outbox = make(), make()
    (process := context.Process(target=echo, args=(inbox, outbox))).start()
    seen = []
    for x in [
        lib.zeros(2),
        lib.zeros(50_000)[::10_000],
        lib.zeros(0),
        lib.from_numpy(np.zeros(2)),
        lib.nn.Parameter(lib.zeros(2)),
        lib.zeros(2).as_subclass(Tagged),
    ]:
        inbox.put(x)
        add_one(back := outbox.get())
        seen.append([x.tolist(), type(back).__name__, back.requires_grad, back.stride()])
    inbox.put(None)
    process.join()
    return seen


def shared():
    lib.set_num_threads(1)
    seen = {name: through_queues(getattr(context, name)) for name in ("Queue", "SimpleQueue")}
    with context.Pool(2) as pool:
        pool.map(add_one, list(rows := lib.zeros(3, 2)))
        seen["pool"] = rows.tolist(), rows.is_shared(), pool.apply(lib.ones, (2,)).is_shared()
    here, there = context.Pipe()
    here.send(storage := lib.zeros(1, dtype=lib.uint8).untyped_storage())
    there.recv().fill_(7)
    seen["storage"] = storage.tolist()
    finish(add_one, forked := lib.zeros(1))  # a fork pickles nothing, and so shares nothing
    seen["fork"] = forked.tolist()
    model = lib.nn.Linear(2, 1, bias=False).share_memory()
    lib.nn.init.zeros_(model.weight)
    finish(train, model), finish(train, model)
    seen["hogwild"] = model.weight.tolist(), model.weight.grad
    try:
        ForkingPickler.dumps(model.weight * 2)
    except RuntimeError as error:
        seen["not a leaf"] = "detach()" in str(error)
    return seen


def arguments():
    base, others = lib.zeros(3), [lib.zeros(1) for _ in range(300)]
    finish(add_one, base[:1], base[2:], *others)
    return base.tolist(), sum(others).item(), base.is_shared()


def put(queue, size):
    lib.multiprocessing.descriptors.LINGER = 0.1 if size == 100_001 else 60
    queue.put(lib.ones(size))


def short_lived():
    queue = context.Queue()
    finish(put, queue, 3)
    seen = [queue.get().sum().item()]
    (process := context.Process(target=put, args=(queue, 100_000))).start()
    process.join(0.3)
    seen.append(queue.get().sum().item())
    process.join()
    finish(put, queue, 100_001)
    try:
        queue.get()
    except ConnectionError as error:
        seen.append("has ended" if "has ended" in str(error) else str(error))
    return seen


def open_mappings():
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    return sum("memfd:refflow" in link for link in links)


def many():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with context.Pool(2) as pool:
        total = sum(pool.map(lib.exp, [lib.zeros(1) for _ in range(2000)])).item()
    pool.join()
    time.sleep(0.05)
    return total, open_mappings()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[3]]()))
