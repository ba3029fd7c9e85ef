"""Serve the driver named in `sys.argv[1]` over stdin and stdout.

The first line of input is the driver's configuration. Each further line is a request, which gets one line in response.
All lines are JSON.
"""

import gc
import json
import os
import runpy
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any


def load_driver(name: str, config: dict[str, Any]) -> Any:
    """Return the `Driver` of the script `name`, constructed from `config`."""
    script_globals = runpy.run_path(str(Path(__file__).with_name(f"{name}.py")))
    return script_globals["Driver"](config)


def handle_request(driver: Any, request: dict[str, Any]) -> dict[str, Any]:
    """Call the method of `driver` that `request` names, and return its result with the elapsed seconds."""
    method = getattr(driver, request.pop("method"))
    start_time = time.perf_counter()
    result = method(**request)
    return {"seconds": time.perf_counter() - start_time, "version": driver.version} | result


def main() -> None:
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # No timing should include a full garbage collection.
    response_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What an engine prints must not be mixed into the responses.
    config = json.loads(input())
    if config["shared_abi"] == sysconfig.get_config_var("SOABI"):  # Extensions for another Python would not load.
        sys.path += config["shared_site_packages"]
    driver = None
    for line in sys.stdin:
        try:
            driver = driver or load_driver(sys.argv[1], config)
            response = handle_request(driver, json.loads(line))
        except Exception as error:  # Each engine raises its own exception types.
            error_type = type(error).__name__
            first_line = str(error).strip().partition("\n")[0]
            response = {"error": first_line or error_type, "out_of_memory": "MemoryError" in error_type}
        print(json.dumps(response), file=response_file, flush=True)


if __name__ == "__main__":
    main()
