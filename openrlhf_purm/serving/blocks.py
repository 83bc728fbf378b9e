"""HTTP carries no step, so a penalty that follows the run advances after every so many samples."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from openrlhf_purm.disk import drafted
from openrlhf_purm.errors import UserError, require
from openrlhf_purm.model.score import Score
from openrlhf_purm.reward.penalty import Penalty, Reward


class Blocks:
    """Every sample of a block is measured against the blocks before it. `state_file` outlives a restart."""

    def __init__(self, penalty: Penalty, size: int, state_file: Path | None) -> None:
        self.penalty, self.size, self.state_file = penalty, size, state_file
        self.block: list[Score] = []
        if state_file and state_file.exists():
            _restore(penalty, state_file)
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
            with drafted(self.state_file) as draft:
                save_file({name: tensor.contiguous() for name, tensor in self.penalty.uncertainty.state.items()}, draft)


def _restore(penalty: Penalty, state_file: Path) -> None:
    try:
        state = {name: tensor.clone() for name, tensor in load_file(state_file).items()}
    except SafetensorError as error:
        raise UserError(f"--state_file {state_file} is damaged ({error}). Delete it to start afresh") from None
    require(
        penalty.uncertainty.restore(state),
        f"--state_file {state_file} holds the state of another penalty than {penalty.config.uncertainty}",
    )
