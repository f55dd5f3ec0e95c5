"""The system's Chromium and Firefox under Selenium.

Each driver is named by its path, so Selenium downloads and reports nothing. Neither browser can look up a name.
"""

import os
import shutil

from selenium import webdriver

from support import need

CHROMIUM_FLAGS = [
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]
FIREFOX_PREFERENCES = {
    "datareporting.policy.dataSubmissionEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "toolkit.telemetry.enabled": False,
}


def program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    need(path, names[0])
    return path


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in CHROMIUM_FLAGS + ["--no-sandbox"] * as_root:
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox", "firefox-esr")
    options.add_argument("--headless")
    for name, value in FIREFOX_PREFERENCES.items():
        options.set_preference(name, value)
    return webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver")))
