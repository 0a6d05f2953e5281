"""Describes a script's attention modules to the coordinator, and applies its layouts to them.

A layout says which rank computes each attention head. The coordinator plans it from the heads'
statistics. An `Engine` is the state behind one `SparseAttention` module.
"""

import statistics
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from dsv.job.ranks import Ranks
from dsv.v1 import layout_pb2, statistics_pb2, trainer_pb2

if TYPE_CHECKING:
    from dsv.attention import SparseAttention, StepReport
    from dsv.attention.engine import Engine


class AttachedAttention:
    """Presents the modules to the coordinator as one model, by concatenating their blocks."""

    def __init__(self, ranks: Ranks, has_coordinator: bool) -> None:
        self.pushed: layout_pb2.Layout | None = None
        """The newest layout that rank 0 has received but not yet broadcast."""
        self._ranks = ranks
        self._has_coordinator = has_coordinator
        self._planned: list[Engine] = []
        self._layout = layout_pb2.Layout()
        self._laid_out: dict[int, object] = {}
        self._seconds = 0.0
        self._described = False
        self._heads_sent: list[tuple[int, int]] = []

    def add(self, modules: Iterable["SparseAttention"]) -> None:
        for engine in (module._engine for module in modules):
            if not self._has_coordinator or engine.frozen or engine in self._planned:
                continue
            kind = _kind_of(engine)
            if kind is not None and kind == _kind_of([*self._planned, engine][0]):
                engine.follow_coordinator()
                self._planned.append(engine)

    def record(self, reports: Sequence["StepReport"], step: statistics_pb2.StepMetrics) -> None:
        """Adds the figures of attention's last step to `step`."""
        step.layout_version = self._layout.version
        if not reports:
            return
        self._seconds = sum(report.compute_seconds for report in reports)
        step.seconds_saved = sum(report.seconds_saved for report in reports)
        if densities := [r.last_density for r in reports if r.last_density is not None]:
            step.stage, step.density = statistics_pb2.STAGE_SPARSE, statistics.fmean(densities)
        if errors := [r.error for r in reports if r.error is not None]:
            step.attention_error = max(errors)
        if losses := [r.predictor_loss for r in reports if r.predictor_loss is not None]:
            step.predictor_loss = statistics.fmean(losses)
        for report in reports:
            if report.gradient_cosine is not None:
                check = statistics_pb2.GradientCheck(
                    cosine=report.gradient_cosine,
                    prediction_distance=report.prediction_distance,
                    target_cosine=report.target_cosine,
                    seconds=report.check_seconds,
                )
                step.gradient_check.CopyFrom(check)

    def take_seconds(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def describe(self, started: trainer_pb2.TrainingStarted) -> None:
        """Adds attention's sizes and measured costs, which are known once a module has run."""
        engine = next((each for each in self._planned if each.instances.learner_kind), None)
        if engine is None:
            return
        figures = engine.instances.current().describe()
        for message in (started.attention, started.calibration, started.links):
            _fill(message, figures)
        started.max_tokens = started.attention.max_tokens
        started.attention.blocks = sum(each.sizes["blocks"] for each in self._planned)
        started.attention.ranks, started.attention.passes = _context_ranks(engine), 1
        self._described = True

    def take_snapshot(self, step: int) -> statistics_pb2.SparsitySnapshot | None:
        """Returns every head's statistics, if they have changed since the last call."""
        instances = [engine.instances.current() for engine in self._planned]
        versions = [(id(each), each.heads_version()) for each in instances]
        if not self._described or versions == self._heads_sent:
            return None
        self._heads_sent = versions
        snapshot = statistics_pb2.SparsitySnapshot(step=step, stage=statistics_pb2.STAGE_DENSE)
        for engine, instance in zip(self._planned, instances, strict=True):
            if engine.instances.learner_kind and not snapshot.tokens:
                _fill(snapshot, instance.describe())
                snapshot.segments.extend(_as_segment(*row) for row in instance.segments())
            if instance.sparse():
                snapshot.stage = statistics_pb2.STAGE_SPARSE
            unions, band_densities, band_shares = instance.head_details()
            # Modules may see different noise levels, so only one module's bands can be reported.
            if len(instances) == 1:
                snapshot.band_shares.extend(band_shares)
            for index, (sparsity, density, kept_mass, error) in enumerate(instance.heads()):
                if index % engine.sizes["heads"] == 0:
                    block = snapshot.blocks.add()
                block.heads.add(
                    sparsity=sparsity,
                    density=density,
                    kept_mass=kept_mass,
                    error=error,
                    dense=density >= 1,
                    key_unions=unions[index],
                    band_densities=band_densities[index] if snapshot.band_shares else [],
                )
        return snapshot

    def update_layout(self, has_news: bool) -> trainer_pb2.LayoutRefused | None:
        """Every rank calls this between steps. `has_news` means that rank 0 has a new layout."""
        if not has_news:
            self._apply(self._layout)
            return None
        pushed = self._ranks.from_first(self.pushed and self.pushed.SerializeToString())
        layout, self.pushed = layout_pb2.Layout.FromString(pushed or b""), None
        if layout.version <= self._layout.version:
            return None
        self._laid_out.clear()
        try:
            self._apply(layout)
        except RuntimeError as error:
            self._laid_out.clear()
            self._apply(self._layout)
            return trainer_pb2.LayoutRefused(version=layout.version, reason=str(error))
        self._layout = layout
        return None

    def _apply(self, layout: layout_pb2.Layout) -> None:
        """Sets the layout on each C++ object that lacks it. A new dtype creates a new object."""
        end = 0
        for index, engine in enumerate(self._planned if layout.blocks else []):
            begin, end = end, end + engine.sizes["blocks"]
            instance = engine.instances.learner_kind and engine.instances.current()
            if instance is None or self._laid_out.get(index) is instance:
                continue
            instance.set_layout([_as_numbers(block) for block in layout.blocks[begin:end]])
            self._laid_out[index] = instance


def _context_ranks(engine: "Engine") -> int:
    return 1 if engine.context_group is None else engine.context_group.size()


def _kind_of(engine: "Engine") -> tuple[int, int, int] | None:
    """Returns the sizes that modules must have in common to be planned together.

    Returns None if the module's ranks are not consecutive, which the planner does not support.
    """
    from torch import distributed

    ranks = _context_ranks(engine)
    if ranks > 1:
        first = distributed.get_rank() // ranks * ranks
        members = distributed.get_process_group_ranks(engine.context_group)
        if members != list(range(first, first + ranks)):
            return None
    return engine.sizes["heads"], engine.sizes["head_dim"], ranks


def _fill(message: Any, figures: dict[str, float]) -> None:  # noqa: ANN401 (any protobuf message)
    for field in message.DESCRIPTOR.fields:
        if field.name in figures:
            setattr(message, field.name, type(getattr(message, field.name))(figures[field.name]))


def _as_segment(tokens: int, *bounds: int) -> statistics_pb2.AttentionSegment:
    segment = statistics_pb2.AttentionSegment(tokens=tokens)
    for begin, end in zip(bounds[::2], bounds[1::2], strict=True):
        segment.visible.add(begin=begin, end=end)
    return segment


def _as_numbers(block: layout_pb2.BlockLayout) -> list[list[float]]:
    selected = layout_pb2.KEY_TRANSFER_SELECTED
    return [
        [
            float(item.head),
            float(item.rank),
            item.query_begin,
            item.query_end,
            float(item.key_transfer == selected),
        ]
        for item in block.items
    ]
