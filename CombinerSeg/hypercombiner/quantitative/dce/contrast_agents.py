"""Literature values for contrast agents and for prostate T1, used where the study does not measure them."""

import re
from dataclasses import dataclass
from typing import Self, override

import numpy as np

from hypercombiner.quantitative.dce.tofts import STANDARD_DOSE

FIELD_STRENGTHS = (1.5, 3.0)  # tesla
PROSTATE_T1 = (1.317, 1.597)  # seconds, at each field strength (de Bazelaire et al. 2004)
DOSE_RANGE = (0.02, 0.3)  # mmol/kg


@dataclass(frozen=True)
class ContrastAgent:
    name: str
    pattern: str
    """A regular expression for its generic and brand names."""
    molarity: float
    """In mmol/mL, as sold."""
    relaxivities: tuple[float, float]
    """In plasma, in 1/(mM s), at each of `FIELD_STRENGTHS` (chiefly Rohrer et al. 2005)."""

    def get_relaxivity(self, field_strength: float) -> float:
        return float(np.interp(field_strength, FIELD_STRENGTHS, self.relaxivities))


AGENTS = (
    ContrastAgent("gadoterate", "gadoter(at|ic|s)|dotar|clariscan|dotagraf|artirem", 0.5, (3.6, 3.5)),
    ContrastAgent("gadobutrol", "gadobutrol|gad[oa]vist", 1.0, (5.2, 5.0)),
    ContrastAgent("gadoteridol", "gadoteridol|prohance", 0.5, (4.1, 3.7)),
    ContrastAgent("gadopentetate", "gadopent|magnevist", 0.5, (4.1, 3.7)),
    ContrastAgent("gadobenate", "gadoben|multihance", 0.5, (6.3, 5.5)),
    ContrastAgent("gadopiclenol", "gadopiclenol|elucirem|vueway", 0.5, (12.8, 11.6)),
)
"""The first is assumed if the agent is unknown."""


@dataclass(frozen=True)
class Injection:
    """The agent and its dose in mmol/kg. Each is None if unknown."""

    agent: ContrastAgent | None = None
    dose: float | None = None

    @classmethod
    def from_label(cls, label: str, volume_ml: float | None, weight_kg: float | None) -> Self:
        """Identify the agent from free text, and compute the dose if it is within `DOSE_RANGE`."""
        agent = next((agent for agent in AGENTS if re.search(agent.pattern, label, re.IGNORECASE)), None)
        dose = agent.molarity * volume_ml / weight_kg if agent and volume_ml and weight_kg else 0
        return cls(agent, dose if DOSE_RANGE[0] <= dose <= DOSE_RANGE[1] else None)

    @override
    def __str__(self) -> str:
        dose = f"{self.dose:.3f} mmol/kg" if self.dose else f"an assumed {STANDARD_DOSE:g} mmol/kg"
        return f"{dose} of {self.agent.name if self.agent else f'an agent assumed to be {AGENTS[0].name}'}"


def get_prostate_t1(field_strength: float) -> float:
    """Return the typical T1 of the prostate in seconds, at a field strength in tesla."""
    return float(np.interp(field_strength, FIELD_STRENGTHS, PROSTATE_T1))
