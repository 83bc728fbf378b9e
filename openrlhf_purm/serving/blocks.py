"""HTTP carries no step, so a penalty that follows the run advances after every so many samples."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from openrlhf_purm.model.checkpoint import loading
from openrlhf_purm.model.score import Score
from openrlhf_purm.reward.penalty import Penalty, Reward


class Blocks:
    """Every sample of a block is measured against the blocks before it. `state_file` outlives a restart."""

    def __init__(self, penalty: Penalty, size: int, state_file: Path | None) -> None:
        self.penalty, self.size, self.state_file = penalty, size, state_file
        self.block: list[Score] = []
        if state_file and state_file.exists():
            with loading(state_file):
                penalty.uncertainty.restore({name: tensor.clone() for name, tensor in load_file(state_file).items()})
        self._save()

    def __call__(self, scores: list[Score]) -> list[Reward]:
        rewards: list[Reward] = []
        while scores:
            room = self.size - len(self.block)
            rewards += self.penalty(scores[:room])
            self.block, scores = self.block + scores[:room], scores[room:]
            if len(self.block) == self.size:
                self.penalty.observe(self.block)
                self.block = []
                self._save()
        return rewards

    def _save(self) -> None:
        if self.state_file:
            draft = self.state_file.with_name(f"{self.state_file.name}.new")
            draft.parent.mkdir(parents=True, exist_ok=True)
            save_file({name: tensor.contiguous() for name, tensor in self.penalty.uncertainty.state.items()}, draft)
            draft.replace(self.state_file)
