"""`purm serve`, and `python -m openrlhf_purm.cli.serve_rm`."""

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.cli.main import run
from openrlhf_purm.serving.config import ServeConfig


def main(argv: list[str]) -> None:
    flags = parse(ServeConfig, "serve", argv, "reward")

    from openrlhf_purm.serving.server import serve

    serve(flags)


if __name__ == "__main__":
    run(main)
