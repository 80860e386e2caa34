tessera_target(tessera_host LAYER SOURCES *.cpp LINK Threads::Threads)
