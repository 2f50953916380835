"""The sampler's part of a checkpoint of release 0.1, in today's form."""

from typing import Any


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    if not saved or "tuning" not in saved["chain"]:
        return saved
    old, target = saved["chain"], saved["target"] or {}
    tuning, potential = old["tuning"], old["potential"]
    chain = {name: old[name] for name in ("step", "draws", "position", "buffers", "kernel", "coordinates")}
    chain["prior"] = potential if "GaussianGamma" in saved["identity"]["prior"] else {"mean": potential["mean"]}
    chain |= {"data": target, "readings": old["readings"] | {"centre": tuning.get("centre")}}
    chain["readings"]["overall"].pop("acceptance", None)
    chain["kernel"]["extra"].pop("acceptance", None)
    if "step_size" in tuning:
        chain["step_size"] = tuning["step_size"]
    automatic = saved["method"]["kernel"] == "Auto"
    tuner = tuning | {"squared_overlap": tuning.get("overlap²", 0.0)}
    adapters = {"GaussianTuner": tuner, "OnlineTuner": tuner, "SwagCollector": tuning}
    for adapter, name in [("LearnMass", "squares"), ("LearnAnchor", "positions")]:
        if name in tuning and not (automatic and name == "squares"):
            adapters[adapter] = dict(zip(("total", "count"), tuning[name], strict=True))
    return saved | {
        "chain": chain,
        "adapters": adapters,
        "tuning": None if not automatic else "gaussian" if saved["gaussian"] else "online",
        "holds_padding": False,
        # Where the chains started was not stored. Linear models' chains and a Density's began at one point.
        "starts": ["unknown"],
    }
