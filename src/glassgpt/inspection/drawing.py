"""matplotlib is optional and slow to import, so it is fetched when the first figure is drawn."""

from types import ModuleType

from glassgpt.errors import require


def plots() -> ModuleType:
    require("matplotlib", "plot", "plotting")
    from glassgpt.inspection import plots

    return plots
