"""Start `glassgpt serve` on loopback, keep many clients at it, some of them badly behaved, and check what is left.

    python benchmarks/serving_soak.py --model distilgpt2 --minutes 10

It fails on a 5xx, a changed answer, a lost slot or connection, or growing memory. It needs Linux, and a model with a
context of at least 256 tokens.
"""

import argparse
import asyncio
import json
import random
import re
import sys
from collections import Counter
from contextlib import suppress
from statistics import median

from servers import call, glassgpt_server, message, sent

PATH = "/v1/completions"
STALL_SECONDS = 75  # longer than the server waits
BURST_SECONDS = 20  # this often every idle client calls at once, which fills the slots and the queue
MEMORY_GROWTH = 0.05  # allowed from the second quarter of the run to the last
BAD_BODIES = [b"{", b"[]", b"\xff\xfe\x00", b"[" * 5000, {"prompt": [-1]}, {"n": 0}, {"max_tokens": 10**9}, {"x": 1}]


class Soak:
    def __init__(self, port, pause):
        self.port, self.pause, self.random = port, pause, random.Random(0)
        self.counts, self.faults, self.texts = Counter(), [], {}
        self.burst, self.over = asyncio.Event(), False

    def body(self, **changes):
        prompt = self.random.choices(range(30), k=self.random.randint(1, 100))
        return {"prompt": prompt, "max_tokens": self.random.randint(1, 100), "ignore_eos": True, **changes}

    async def ask(self, request, *statuses):
        reply = await call(self.port, request)
        if reply.status not in statuses:
            self.faults.append(f"expected {statuses}: {reply.data[:300]}")
        return reply

    async def plain(self):
        """The same few requests come again and again, and must get the same text whatever else is running."""
        seed = self.random.randrange(50)
        reply = await self.ask(message(PATH, {"prompt": [seed % 30] * 8, "seed": seed, "max_tokens": 40}), 200, 429)
        if reply.status == 200:
            text = json.loads(reply.body)["choices"][0]["text"]
            if self.texts.setdefault(seed, text) != text:
                self.faults.append(f"seed {seed} gave two texts")

    async def stream(self):
        body = self.body(stream=True, stream_options={"include_usage": True}, n=self.random.randint(1, 4))
        reply = await self.ask(message(PATH, body), 200, 429)
        if reply.status == 200 and (b"[DONE]" not in reply.data or reply.tokens != body["n"] * body["max_tokens"]):
            self.faults.append(f"a stream was cut short: {reply.data[-300:]}")

    async def score(self):
        await self.ask(message(PATH, self.body(max_tokens=0, echo=True, logprobs=5)), 200, 429)

    async def leave_a_stream(self):
        async with sent(self.port, message(PATH, self.body(stream=True, n=8, max_tokens=150))) as reader:
            await reader.read(1)

    async def leave_before_the_answer(self):
        async with sent(self.port, message(PATH, self.body(n=8, max_tokens=150))):
            await asyncio.sleep(self.random.uniform(0, 0.03))

    async def stop_sending(self):
        request = message(PATH, self.body())
        async with sent(self.port, request[: self.random.randrange(len(request))]) as reader:
            try:
                await asyncio.wait_for(reader.read(), 10 * STALL_SECONDS)
            except TimeoutError:
                self.faults.append("a client that stopped sending was not dropped")

    async def never_read(self):
        async with sent(self.port, message(PATH, self.body(stream=True, n=8, echo=True, logprobs=30))):
            await asyncio.sleep(STALL_SECONDS)

    async def bad_body(self):
        await self.ask(message(PATH, self.random.choice(BAD_BODIES)), 400, 429)

    async def large_body(self):
        await self.ask(message(PATH, b"").replace(b"Length: 0", b"Length: 99999999"), 413)

    async def client(self):
        habits = {self.plain: 30, self.stream: 25, self.score: 5, self.leave_a_stream: 12, self.bad_body: 12}
        habits |= {self.leave_before_the_answer: 12, self.large_body: 2, self.stop_sending: 1, self.never_read: 1}
        while not self.over:
            (habit,) = self.random.choices(list(habits), list(habits.values()))
            self.counts[habit.__name__] += 1
            await habit()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.burst.wait(), self.random.expovariate(1 / self.pause))

    async def metrics(self):
        """Each sample by its name, summed over its labels, and the count of responses by status."""
        text, values = (await call(self.port, message("/metrics"))).body.decode(), Counter()
        for name, labels, value in re.findall(r"^(\w+)(\{.*\})? (\S+)$", text, re.MULTILINE):
            status = name.endswith("_total") and re.search(r'status="(\d+)"', labels)
            values[int(status[1]) if status else name] += float(value)
        return values

    async def slots_in_use_when_full(self, slots):
        most = 0
        asking = asyncio.create_task(self.ask(message(PATH, self.body(prompt=[[0]] * slots, max_tokens=250)), 200))
        while not asking.done():
            most = max(most, (await self.metrics())["glassgpt_running"])
        return most

    async def run(self, clients, seconds):
        before, megabytes = await self.metrics(), []
        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(self.client())
            for second in range(1, seconds + 1):
                await asyncio.sleep(1)
                megabytes.append((await self.metrics())["process_resident_memory_bytes"] / 1e6)
                if second % BURST_SECONDS == 0:
                    self.burst.set()
                    self.burst.clear()
            self.over = True
        await asyncio.sleep(2)
        after = await self.metrics()
        slots, statuses = int(after["glassgpt_slots"]), {s: int(n) for s, n in after.items() if isinstance(s, int)}
        quarters = [median(megabytes[i * seconds // 4 : (i + 1) * seconds // 4]) for i in range(4)]
        print(f"{self.counts.total():,} calls: {dict(self.counts)}")
        print(
            f"responses by status, with the polls of /metrics (499: the client left): {dict(sorted(statuses.items()))}"
        )
        print(f"{after['glassgpt_generated_tokens_total']:,.0f} tokens written")
        print(f"resident MB by quarter: {', '.join(f'{mb:.0f}' for mb in quarters)}; peak {max(megabytes):.0f}")
        return {
            "no 5xx": max(statuses) < 500,
            "every answer as expected": not self.faults,
            "nothing left running or waiting": after["glassgpt_running"] == after["glassgpt_waiting"] == 0,
            f"all {slots} slots still usable": await self.slots_in_use_when_full(slots) == slots,
            "no connection left open": after["process_open_fds"] <= before["process_open_fds"],
            "flat memory": quarters[3] <= quarters[1] * (1 + MEMORY_GROWTH),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilgpt2")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--pause", type=float, default=3, help="mean seconds between a client's calls")
    parser.add_argument("--max-queue", type=int, default=32, help="small, so that some calls are turned away")
    options = parser.parse_args()
    with glassgpt_server(options.model, "--max-queue", options.max_queue) as server:
        soak = Soak(server.port, options.pause)
        checks = asyncio.run(soak.run(options.clients, max(4, round(60 * options.minutes))))
        server.process.terminate()
        checks["a clean exit on SIGTERM"] = server.process.wait() == 0
        logged = server.log.read_text().splitlines()[1:]
        checks["nothing in the log"] = not logged
    for line in [
        *soak.faults[:10],
        *logged[:40],
        *(f"{'ok' if ok else 'FAILED'}: {name}" for name, ok in checks.items()),
    ]:
        print(line)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
