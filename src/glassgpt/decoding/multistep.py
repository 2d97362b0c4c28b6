"""Multi-step decoding: a GPU draws the tokens itself, and reads each while the last is still being handed out here."""

from glassgpt.backend import Backend
from glassgpt.decoding.running import Work


def steps_ahead(backend: Backend, plan: list[Work]) -> int:
    """How many steps the back end can take by itself, before anything but the tokens would change in the plan."""
    steps = backend.most_steps
    for one, segment, _, _ in plan:
        if steps < 2 or not one.decoding or len(segment.tokens) > 1 or one.hooks or not one.sampler.filters:
            return 1
        steps = min(steps, one.request.tokens_left, one.slot.room - segment.start)
    return steps


def write_ahead(backend: Backend, plan: list[Work], steps: int) -> int:
    """Take up to that many steps, and return how many tokens were read."""
    batch, read = [work.sequence for work in plan], 0
    samplers = [one.sampler for one in batch]
    filters = [sampler.filters for sampler in samplers if sampler.filters]

    def keys() -> list[int]:
        return [sampler.noise.multiplier() for sampler in samplers]

    for tokens in backend.write([work.segment for work in plan], filters, keys, steps):
        for one, sampler, token in zip(batch, samplers, tokens, strict=True):
            request = one.request
            if token is None:  # such as a tie, or logits that are not finite: the sampler's to settle
                sampler.filters = None
            elif not request.finish_reason:
                sampler.append(token)
                one.slot.tokens.append(request.tokens[-2])
                read += 1
        if None in tokens or all(one.request.finish_reason for one in batch):
            break
    return read
