"""The entry point's class: the planted family, which stays as it was written against 0.1.0, built faster."""

from dataclasses import replace

from planted_family import PlantedFamily

# nvcc then takes a third of the time. The CUDA runtime is still linked in, with all that it needs of glibc.
AS_HOST_CODE = ("-x=c++", "-include=driver_types.h", "-Xlinker=--undefined=cudaGetLastError")


class QuickPlantedFamily(PlantedFamily):
    def source(self, kernel):
        source = super().source(kernel)
        return replace(source, flags=AS_HOST_CODE) if self.device_kind == "cpu" else source
