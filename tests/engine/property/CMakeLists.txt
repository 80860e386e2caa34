tessera_test(property_test PCH torch SOURCES *.cpp LINK engine_harness)
