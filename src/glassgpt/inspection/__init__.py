"""Looking inside a model. Shapes: L layers, H heads, T tokens, D width, V vocabulary."""

from glassgpt.inspection.attribution import Attribution
from glassgpt.inspection.inspection import Inspection, Lens, top_probabilities
from glassgpt.inspection.patching import Sweep, patch
from glassgpt.inspection.tracer import Tracer

__all__ = ["Attribution", "Inspection", "Lens", "Sweep", "Tracer", "patch", "top_probabilities"]
