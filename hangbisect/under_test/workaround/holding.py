"""Keeps flags and torch's switches at our values, even if the program sets them again."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import torch


def hold_flags(flags: dict[str, str | None]) -> None:
    """Set these environment variables (None unsets one), and ignore any later change to them."""
    for name, value in flags.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    held = set(map(os.environ.encodekey, flags))
    usual: Any = type(os.environ)
    ignored: dict[Any, Any] = {}

    def is_held(name: Any) -> bool:
        return os.environ.encodekey(os.fsdecode(name)) in held

    def unless_held(function: Any) -> Any:
        return lambda name, *value: None if is_held(name) else function(name, *value)

    class HeldEnviron(usual):  # type: ignore[misc]
        def __setitem__(self, name: Any, value: Any) -> None:
            if is_held(name):
                ignored[name] = value
            else:
                super().__setitem__(name, value)

        def __delitem__(self, name: Any) -> None:
            unless_held(super().__delitem__)(name)

        def __contains__(self, name: Any) -> bool:
            return self.encodekey(name) in self._data

        def __getitem__(self, name: Any) -> Any:  # a program that has just set it expects no KeyError
            return ignored[name] if name in ignored and name not in self else super().__getitem__(name)

        def get(self, key: Any, default: Any = None) -> Any:
            return super().get(key) if key in self else default

        def clear(self) -> None:  # the inherited one would loop until all are gone, which held ones never are
            for name in list(self):
                del self[name]

    for name in {"environ", "environb"} & vars(os).keys():
        getattr(os, name).__class__ = HeldEnviron
    for name in {"putenv", "unsetenv"} & vars(os).keys():
        setattr(os, name, unless_held(getattr(os, name)))


def hold_switch(setter_name: str, *about: Any) -> None:
    """Make this function of torch ignore every call whose arguments begin with `about`."""
    setter: Any = getattr(torch._C, setter_name, None)

    def held(*args: Any, **named: Any) -> Any:
        return None if args[: len(about)] == about else setter(*args, **named)

    backends = [getattr(torch.backends, name, None) for name in ("cudnn", "miopen", "mkldnn", "mha")]
    for module in (torch, torch._C, *backends):
        if hasattr(module, setter_name):
            setattr(module, setter_name, held)
    for backend in backends:  # their properties hold their own reference to the setter
        for attribute in vars(type(backend)).values():
            if setter and getattr(attribute, "setter", None) is setter:
                attribute.setter = held


def hold_attention_backends(**held: bool) -> None:
    """Keep these attention backends on or off. If the program asks for one that is off, others take its place."""
    names = [
        name for name in ("flash", "mem_efficient", "cudnn", "math") if hasattr(torch._C, f"_set_sdp_use_{name}")
    ]
    setters = {name: getattr(torch._C, f"_set_sdp_use_{name}") for name in names}
    wanted = {name: getattr(torch._C, f"_get_{name}_sdp_enabled")() for name in names}

    def choose(**choice: bool) -> None:
        wanted.update(choice)
        enabled = {**wanted, **held}
        if not any(enabled.values()):
            enabled = {**dict.fromkeys(names, True), **held}
        elif any(wanted[name] and not enabled[name] for name in names):
            enabled = {**wanted, "math": True, **held}  # math supports every call
        for name, setter in setters.items():
            setter(enabled[name])

    for name in names:
        setattr(torch._C, f"_set_sdp_use_{name}", partial(lambda name, value: choose(**{name: value}), name))
    choose()
