"""`purm serve`, and `python -m openrlhf_purm.cli.serve_rm`."""

from dataclasses import dataclass

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.cli.main import run
from openrlhf_purm.serving.config import ServeConfig


@dataclass(frozen=True, kw_only=True)
class Flags(ServeConfig):
    """Serves r − λ·u to OpenRLHF's --reward.remote_url, at POST /get_reward."""


def main(argv: list[str]) -> None:
    flags = parse(Flags, "serve", argv, "reward")

    from openrlhf_purm.serving.server import serve

    serve(flags)


if __name__ == "__main__":
    run(main)
