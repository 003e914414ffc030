"""The stages, which make something of stored or live episodes. Each has a folder here.

The modules beside those folders are what the stages share:

    source           SOURCE, and when to stop taking from it
    part_reader      its parts and annotations, from a folder or a feed
    episode_joiner   whole episodes from those parts, which wait in the stage's database
    episode_reader   both together, with commits, timeouts and signals
    received         the folder that keeps what a feed sent
    state            the database, and the lock on a stage's output
"""
