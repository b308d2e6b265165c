"""Removes from a text whatever could identify the site."""

from __future__ import annotations

import os
import pwd
import re
import socket
from contextlib import suppress

PATTERNS = (
    (r"GPU-[0-9a-fA-F]{16}\b", "<uuid>"),
    (r"(?:GPU|MIG)-[0-9a-fA-F]{8}-[0-9a-fA-F-]+", "<uuid>"),
    (r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", "<uuid>"),
    (r"\b[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]\b", "<pci id>"),
    (r"\b\d{1,3}(?:\.\d{1,3}){3}\b", "<address>"),
    (r"(?<![\w>])/(?!dev/nvidia)[^\s'\"`,;]+", "<path>"),
)


def scrub(text: str) -> str:
    """This is for messages, which may quote the system, the driver or sgpu."""
    for pattern, mark in PATTERNS:
        text = re.sub(pattern, mark, text)
    host = re.escape(socket.gethostname().split(".")[0])
    text = re.sub(rf"(?<![\w<]){host}(?:\.[\w-]+)*(?!\w)", "<host>", text)
    for user in _user_names():
        text = re.sub(rf"(?<![\w<]){re.escape(user)}(?!\w)", "<user>", text)
    return text


def _user_names() -> set[str]:
    names = {os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")}
    with suppress(KeyError):
        names.add(pwd.getpwuid(os.getuid()).pw_name)
    return names - {""}
