tessera_test(modules_test PCH torch SOURCES *.cpp LINK tessera_engine tessera_test_support)
