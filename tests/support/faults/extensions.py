"""Faults: additions to the product."""


def add_the_examples():
    from examples import extending

    extending.register()
