"""Finding a chart's faults before it runs, proving it, generating its tests, and drawing it."""

from perdure.analysis.checks import check
from perdure.analysis.coverage import Coverage
from perdure.analysis.diagram import draw
from perdure.analysis.findings import Finding
from perdure.analysis.moves import Path, Step
from perdure.analysis.proof.prove import prove
from perdure.analysis.proof.replay import replay
from perdure.analysis.proof.report import Proof
from perdure.analysis.proof.world import World
from perdure.analysis.search import Paths, shortest_paths
from perdure.analysis.strategy import random_paths

__all__ = [
    "Coverage",
    "Finding",
    "Path",
    "Paths",
    "Proof",
    "Step",
    "World",
    "check",
    "draw",
    "prove",
    "random_paths",
    "replay",
    "shortest_paths",
]
