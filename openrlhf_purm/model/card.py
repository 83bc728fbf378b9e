"""A checkpoint's model card. Its facts are also in the YAML front matter, so they survive loading and saving."""

import re
from pathlib import Path
from typing import Any

import yaml

from openrlhf_purm.disk import write_text
from openrlhf_purm.model.checkpoint import RewardModelConfig, find_file

FILE = "README.md"
_KEY = "openrlhf_purm"
_USE = """## Use

Install openrlhf-purm, and then:

```python
from openrlhf_purm import PenalizedReward

(result,) = PenalizedReward("PATH OR HUB NAME")(["Name a fruit."], ["A pear."])
print(result.proxy_reward, result.uncertainty, result.reward)
```

`proxy_reward` is in standard deviations from the mean of the training samples. Compare it only among responses to
one prompt. To train a policy on it, pass it to `purm ppo` as `--reward.model_name_or_path`.
"""


def public_name(name: str) -> str:
    """A card may be published, so it gives no path on the author's machine."""
    return Path(name).resolve().name if Path(name).exists() else name


def read(name: str | Path, **hub: Any) -> dict[str, Any]:
    path = find_file(name, FILE, **hub)
    front = re.match(r"---\n(.*?)\n---\n", Path(path).read_text("utf-8", "replace"), re.DOTALL) if path else None
    try:
        return dict(yaml.safe_load(front[1])[_KEY]) if front else {}
    except (yaml.YAMLError, LookupError, TypeError, ValueError):  # Its author has rewritten it.
        return {}


def is_free(folder: Path) -> bool:
    """Whether the card may be written. A README that the user wrote or added to is never replaced."""
    path = folder / FILE
    return not path.exists() or (bool(read(folder)) and path.read_text("utf-8", "replace").endswith(_USE))


def write(folder: Path, config: RewardModelConfig, facts: dict[str, Any]) -> None:
    facts = facts | {"method": config.method}
    options = ", ".join(f"{name} {value}" for name, value in sorted(config.options.items()))
    rows = {
        "Method": _code(config.method) + f" ({_code(options)})" * bool(options),
        "Started from": _code(facts.get("base", config.backbone.model_type)),
        "Length limit": f"{config.max_len:,} tokens",
    }
    if "data" in facts:
        rows[facts["use_of_data"]] = f"{facts['pairs']:,} pairs from {', '.join(map(_code, facts['data']))}"
    if "accuracy" in facts:
        rows["Accuracy on those pairs"] = f"{facts['accuracy']:.1%}"
    if "repair_pairs" in facts:
        rows["Then repaired with"] = f"{facts['repair_pairs']:,} more pairs, with the backbone unchanged"
    if "fix_edits" in facts:
        rows["Then fixed with"] = f"{facts['fix_edits']:,} edits that `purm audit` made and labelled as worse"
    rows["Held-out accuracy"] = "Not measured"
    if test := facts.get("held_out"):
        low, high = test["interval"]
        rows["Held-out accuracy"] = (
            f"{test['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}) on {test['pairs']:,} pairs from "
            f"{_code(test['data'])}. Choosing the longer response gives {test['longer_wins']:.1%}."
        )
    front = yaml.safe_dump({"library_name": "openrlhf-purm", "tags": ["reward-model", "rlhf"], _KEY: facts})
    table = "".join(f"| {name} | {value} |\n" for name, value in rows.items())
    write_text(
        folder / FILE,
        f"---\n{front}---\n\n# A reward model with an uncertainty\n\n| | |\n| --- | --- |\n{table}\n{_USE}",
    )


def _code(text: str) -> str:
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"
