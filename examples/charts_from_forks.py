"""Load a dataset once, fork, and draw a chart in each fork. They are saved in this folder.

The first run builds the image `data`, which takes some minutes.
"""

from pathlib import Path

import trio

import qsbx

LOAD = """
import matplotlib.pyplot
from sklearn.datasets import load_iris

flowers = load_iris(as_frame=True).frame
len(flowers)
"""
CHARTS = {
    "lengths": "flowers['petal length (cm)'].plot.hist()",
    "shapes": "flowers.plot.scatter('sepal length (cm)', 'sepal width (cm)')",
}


async def draw(fork, name):
    async with fork, fork.interpreter() as py:
        result = await py.run(CHARTS[name])
    (png,) = (each.png for each in result.results if each.png)
    Path(f"{name}.png").write_bytes(png)
    print(f"saved {name}.png")


async def main():
    async with qsbx.open_sandbox(image="data") as sb:
        async with sb.interpreter() as py:
            print("rows:", (await py.run(LOAD)).text)
        async with trio.open_nursery() as nursery:
            for fork, name in zip(await sb.fork(len(CHARTS)), CHARTS, strict=True):
                nursery.start_soon(draw, fork, name)


trio.run(main)
