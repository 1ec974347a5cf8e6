from ..options import Overrides, PresetDirectory


def config(overrides: Overrides = None, presets: PresetDirectory = None) -> None:
    """Print the composed config, with every key.

    A null takes its value from the table list, or else the default.

    \b
    For example:
      shardwright config cluster=h200 world_size=32
    """
    import yaml

    from ..composition import compose_config

    composed = compose_config(overrides or (), presets)
    print(yaml.safe_dump(composed.model_dump(mode="json"), sort_keys=False), end="")


def presets(presets: PresetDirectory = None) -> None:
    """List the presets of each config group."""
    from ...common.formatting import escape_controls
    from ..composition import list_presets
    from ..config import GROUPS

    for group, names in list_presets(presets).items():
        print(f"{group}:")
        for name in names:
            print(f"  {escape_controls(name)}{' (default)' if name == GROUPS[group].default else ''}")
