"""A program that prints botocore's AWS key as a `credential_process` does, or null for none.

The core runs it whenever it needs a fresh key. Its arguments are its parent's `sys.path`.
"""

import os
import sys


def register() -> None:
    """Tells the core how to run it, unless Python is embedded or frozen and has no interpreter."""
    from headrace import _core

    interpreter = sys.executable or ""
    if getattr(sys, "frozen", False) or not interpreter.rpartition("/")[2].startswith("python"):
        return
    folders = (folder for folder in sys.path if isinstance(folder, str))
    _core.set_botocore_command([os.fsencode(it) for it in (interpreter, __file__, *folders)])


def _find_key() -> dict[str, object] | None:
    try:
        import botocore.session
    except ImportError:
        return None
    try:
        credentials = botocore.session.get_session().get_credentials()
        if credentials is None:
            return None
        key = credentials.get_frozen_credentials()
    except Exception as error:
        # Its message may quote a secret, so only its type and AWS's code are given.
        response = getattr(error, "response", None)
        code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
        return {"Error": type(error).__name__ + (f" ({code})" if code else "")}
    expiry = getattr(credentials, "_expiry_time", None)  # It has no public name.
    return {
        "Version": 1,
        "AccessKeyId": key.access_key,
        "SecretAccessKey": key.secret_key,
        "SessionToken": key.token,
        "Expiration": expiry and expiry.isoformat(),
    }


if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    import json

    print(json.dumps(_find_key()))
