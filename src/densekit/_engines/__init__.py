"""The engines that run plans. Only `select` knows them all."""
