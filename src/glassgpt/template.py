"""How an instruction is worded, the same in fine-tuning and in use. A model keeps its own template."""

import re
from collections.abc import Mapping

from glassgpt.errors import GlassGPTError

# The answer follows the last line at once, and ends with end-of-text.
DEFAULT_TEMPLATE: dict[str, str] = {
    "instruction": "### Instruction:\n{instruction}\n\n### Response:\n",
    "instruction_with_input": "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
}
# For models tuned on prompts and completions, which are used as they are.
PLAIN_TEMPLATE: dict[str, str] = {"instruction": "{instruction}", "instruction_with_input": "{instruction}\n\n{input}"}


def apply_template(template: Mapping[str, str], instruction: str, input: str = "") -> str:
    """The prompt for an instruction and its optional input."""
    key = "instruction_with_input" if input.strip() else "instruction"
    wording = template.get(key)
    if not isinstance(wording, str) or "{instruction}" not in wording:
        raise GlassGPTError(f"the model's template needs an entry {key!r} that holds {{instruction}}")
    # Not str.format: a template comes with a model, and must not reach into Python objects.
    values = {"{instruction}": instruction, "{input}": input}
    return re.sub(r"\{instruction\}|\{input\}", lambda match: values[match[0]], wording)
