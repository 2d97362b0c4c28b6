"""How fast rotary positions turn. Both back ends use these very numbers, as a last bit shows after 4,000 tokens."""

import numpy as np

from glassgpt.config import ModelConfig


def rotary_frequencies(config: ModelConfig) -> np.ndarray:
    """Radians a token, for each pair of channels (i, i + rotary_dim / 2).

    Models were trained with every step of this rounded to float32, and with angles that are float32 products.
    """
    exponents = np.arange(0, config.rotary_dim, 2, dtype=np.float32) / max(1, config.rotary_dim)
    frequencies = 1 / (config.rotary_base ** exponents.astype(np.float64)).astype(np.float32)
    if config.rotary_scaling != "llama3":
        return frequencies / config.rotary_factor
    turns = config.rotary_context / (2 * np.pi / frequencies)
    kept = np.clip((turns - config.rotary_low) / (config.rotary_high - config.rotary_low), 0, 1)
    return (1 - kept) * frequencies / config.rotary_factor + kept * frequencies
