"""The result of converting a series to physical units."""

from dataclasses import dataclass, field

from hypercombiner.data.volume import Volume


@dataclass(frozen=True, eq=False)
class QuantitativeMaps:
    """SUV or DCE maps by name, with a `source` and `notes` for the report."""

    volumes: dict[str, Volume]
    source: str
    notes: tuple[str, ...] = ()
    clinical_values: dict[str, float] = field(default_factory=dict)
    """The values that the tags of the series state."""
