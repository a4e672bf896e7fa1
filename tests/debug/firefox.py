"""Starts a stock Firefox for Playwright, which drives it over WebDriver BiDi: `firefox.py PROGRAM ARGUMENTS...`.

Playwright sets each page's colour scheme with a command that Firefox ESR lacks. This relay answers that one itself.
"""

import json
import re
import subprocess
import sys
import threading
from contextlib import suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

ANNOUNCEMENT = "WebDriver BiDi listening on "


def relay(playwright, address):
    def answers():
        with suppress(ConnectionClosed):
            for message in firefox:
                playwright.send(message)
        playwright.close()

    with connect(f"{address}/session", max_size=None, proxy=None, ping_interval=None) as firefox:
        threading.Thread(target=answers, daemon=True).start()
        with suppress(ConnectionClosed):
            for message in playwright:
                if (command := json.loads(message))["method"] == "emulation.setMediaFeaturesOverride":
                    playwright.send(json.dumps({"type": "success", "id": command["id"], "result": {}}))
                else:
                    firefox.send(message)


def main():
    with subprocess.Popen(sys.argv[1:], stderr=subprocess.PIPE, text=True) as process:
        address = next(found[1] for line in process.stderr if (found := re.search(rf"{ANNOUNCEMENT}(\S+)", line)))
        with serve(lambda client: relay(client, address), "127.0.0.1", 0, max_size=None, ping_interval=None) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            print(f"{ANNOUNCEMENT}ws://127.0.0.1:{server.socket.getsockname()[1]}", file=sys.stderr, flush=True)
            process.stderr.read()


if __name__ == "__main__":
    main()
