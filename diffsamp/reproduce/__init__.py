"""The figures and claims of both papers, measured again."""

from pydantic import BaseModel, ConfigDict

from diffsamp.reproduce import msgd, orders, sampler, two_modes


class Reproduction(BaseModel):
    """A config file: a table for each experiment to run."""

    model_config = ConfigDict(extra="forbid")

    figure_1: orders.Figure1 | None = None
    figure_2: sampler.Figure2 | None = None
    figure_3: orders.Figure3 | None = None
    theorem_2: sampler.Theorem2 | None = None
    score_error: sampler.ScoreError | None = None
    example_2: two_modes.Example2 | None = None
    central_limit: msgd.CentralLimit | None = None
    wasserstein: msgd.Wasserstein | None = None
    convex_rate: msgd.ConvexRate | None = None
    lemma_11: msgd.Lemma11 | None = None
