"""``--attach`` for a hand-written loop on an ``Accelerator``.

``save_state`` holds the models, but not where the script's loops are, nor its own variables such as
a step counter or the best loss. So the script is compiled with a hook around each loop that leads
to ``accelerator.backward``. A resume passes over the turns that are done without running their
bodies, and puts the variables back. Where it could not be exact, the user is told at that step.

``source`` finds the loops, ``training`` drives them, ``variables`` keeps the script's own state,
``prepared`` keeps the Accelerator's, and ``commits`` saves both.
"""
