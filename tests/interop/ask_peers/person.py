"""The person's part: a browser for `eragate` to launch, and answering in Chromium."""

from tests.support.browser import page
from tests.support.waiting import PATIENCE, eventually


class Desktop:
    """`browser` is a command for the variable BROWSER. It notes each URL, for a test to open."""

    def __init__(self, folder):
        self._urls = folder / "opened"
        self._urls.touch()
        script = folder / "browser"
        script.write_text(f'#!/bin/sh\necho "$1" >> "{self._urls}"\n')
        script.chmod(0o700)
        self.browser = str(script)

    @property
    def opened(self):
        return self._urls.read_text().split()

    async def tab(self, number=1, seconds=PATIENCE):
        return (await eventually(lambda: self.opened[number - 1 :], f"tab {number} to open", seconds))[0]


async def confirm_deletion(url, token=None, last_words="You accepted"):
    """Choose note-14 on the page of `notes_delete` and accept, after signing in with any `token`."""
    async with page() as tab:
        await tab.goto(url)
        if token:
            await tab.get_by_label("Your token").fill(token)
            await tab.keyboard.press("Enter")
        await tab.get_by_label("A stray copy.").check()
        await tab.get_by_label("Delete it for good").check()
        await tab.get_by_role("button", name="Accept").click()
        await tab.get_by_text(last_words).wait_for()
