tessera_test(modules_test PCH torch SOURCES *.cpp LINK tessera_modules tessera_test_support)
