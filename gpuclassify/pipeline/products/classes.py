"""Reads the user's names and numbers for classes."""

from collections.abc import Iterable, Sequence

from gpuclassify.errors import UsageError
from gpuclassify.model.network import Model


def find_class(word: int | str, model: Model, option: str) -> int:
    """A class by its name, or else by its number."""
    text = str(word).strip()
    spellings = (word, text) if isinstance(word, str) else ()
    for name in spellings:
        if name in model.class_names:
            return model.class_names.index(name)
    if text.isdecimal() and len(text) < 10 and int(text) < model.classes:
        return int(text)
    named = ", ".join(f"{number} {name!r}" for number, name in enumerate(model.class_names))
    raise UsageError(f"{option}: the model has no class {word!r}. It has {named or f'0 to {model.classes - 1}'}")


def choose_classes(choice: str | Sequence[int | str] | None, model: Model) -> tuple[int, ...]:
    """The numbers that `--classes` stands for, in the user's order."""
    if choice is None and model.classes == 2 and model.has_classes and not model.is_multilabel:
        return (1,) if model.is_one_sigmoid else (0,)
    if choice is None or (isinstance(choice, str) and choice == "all"):
        return tuple(range(model.classes))
    if isinstance(choice, str):
        words: Sequence[int | str] = [choice] if choice in model.class_names else choice.split(",")
    else:
        words = list(choice) if isinstance(choice, Iterable) else [choice]
    chosen = tuple(find_class(word, model, "--classes") for word in words)
    if not chosen or len(set(chosen)) < len(chosen):
        raise UsageError("--classes needs one or more classes, each named once")
    return chosen
