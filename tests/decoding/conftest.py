from unittest import mock

import pytest
from support import character_tokenizer, tiny_model

from glassgpt.cpu import backend


@pytest.fixture(scope="session")
def load_drafted():
    """Loads a tiny model with an int8 draft model that writes `length` tokens a step, whatever the clock says."""

    def load(tokenizer=None, length=5, **config):
        tokenizer = tokenizer or character_tokenizer()
        with mock.patch.multiple(backend, DRAFT_FROM=0, PATIENCE=0):
            lm = tiny_model(tokenizer=tokenizer, **config)
        lm.scheduler.drafting.controller.model_length = lambda *_: length
        return lm

    return load


@pytest.fixture(scope="session")
def drafted(load_drafted):
    lm = load_drafted()
    lm.scheduler.calibrate()
    return lm


@pytest.fixture(scope="session")
def alone():
    """`generate` on the tiny model, with no drafts, no other request and nothing remembered."""
    lm = tiny_model(load={"drafts": False, "threads": 1})

    def generate(*arguments, **settings):
        lm.forget()
        return lm.generate(*arguments, **settings)

    return generate
