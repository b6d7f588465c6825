"""The random choices of a generated case."""

import random


class Choices:
    """All of them follow from ``number``. ``story`` lists the calls that they led to, as (name, arguments, options)."""

    def __init__(self, number):
        self.number, self.rng, self.story = number, random.Random(number), []

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        return self.rng.choice(choices)

    def sometimes(self, probability, **options):
        return options if self.chance(probability) else {}
