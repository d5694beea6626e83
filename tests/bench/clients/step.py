"""A Python step of the `pipeline` case, which gives back its input. Its argument is its name."""

import sys

import pillion

client, TENSOR = pillion.connect(), ("float32", (1, 4))


@client.provide(sys.argv[1], inputs={"input": TENSOR}, outputs={"output": TENSOR})
def step(input):
    return {"output": input}


client.run_providers()
