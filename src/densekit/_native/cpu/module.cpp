// The Python module. It is built once for each instruction set, under the name DK_MODULE.
// Addresses cross as integers; _engines/cpu keeps what they point to alive.
#include "cpu/gibbs.h"
#include "cpu/machine.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;
using namespace dk;

namespace {

template <class Record> std::vector<Record> unpack(const nb::bytes &packed) {
  if (packed.size() % sizeof(Record))
    throw std::invalid_argument("the Python and C++ halves of densekit do not match; reinstall it");
  std::vector<Record> records(packed.size() / sizeof(Record));
  memcpy(records.data(), packed.c_str(), packed.size());
  return records;
}

// If Python is exiting, taking the GIL back ends a daemon thread by unwinding it, which would abort
// the process here. Such a thread is parked instead.
struct WithoutGil {
  PyThreadState *const state = PyEval_SaveThread();
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state);
    } catch (...) {
      for (;;)
        std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }
};

// A type of this file alone, as the three builds may be loaded side by side.
template <class Base> struct DK_MODULE : Base {
  using Base::Base;
};

template <class T> Gemm<T> gemm_in(const nb::object &capsule) {
  void *address = capsule.is_none() ? nullptr : nb::borrow<nb::capsule>(capsule).data();
  return reinterpret_cast<Gemm<T>>(address);
}

using PackedFormula = std::tuple<nb::bytes, int, int, bool>;

template <class T> void define_machine(nb::module_ &module, const char *name) {
  using Own = DK_MODULE<Machine<T>>;
  nb::class_<Own>(module, name)
      .def(
          "__init__",
          [](Own *self, nb::bytes program, const std::vector<PackedFormula> &packed,
             const std::vector<int> &widths, const std::vector<int> &groups,
             const std::vector<int> &starts, int rows, int threads, nb::object gemm) {
            std::vector<Formula<T>> formulas;
            for (const auto &[nodes, result, derivative, normalises] : packed)
              formulas.push_back({unpack<Node>(nodes), result, derivative, normalises});
            new (self) Own(unpack<Instruction>(program), formulas, widths, groups, starts, rows,
                           threads, gemm_in<T>(gemm));
          },
          nb::arg("program"), nb::arg("formulas"), nb::arg("widths"), nb::arg("groups"),
          nb::arg("starts"), nb::arg("rows"), nb::arg("threads"), nb::arg("gemm").none())
      .def("run", [](Own &self, nb::bytes packed, int steps, uintptr_t parameters, uintptr_t slots,
                     i64 size) {
        const Task task = unpack<Task>(packed).at(0);
        const WithoutGil released;
        self.run(task, steps, reinterpret_cast<T *>(parameters), reinterpret_cast<T *>(slots),
                 size);
      });
}

template <class T> void define_gibbs_machine(nb::module_ &module, const char *name) {
  using Own = DK_MODULE<GibbsMachine<T>>;
  nb::class_<Own>(module, name)
      .def(
          "__init__",
          [](Own *self, nb::bytes program, nb::bytes sides, nb::bytes extents, int rows,
             int threads, nb::object gemm) {
            new (self) Own(unpack<GibbsInstruction>(program), unpack<Side>(sides),
                           unpack<Extent>(extents), rows, threads, gemm_in<T>(gemm));
          },
          nb::arg("program"), nb::arg("sides"), nb::arg("extents"), nb::arg("rows"),
          nb::arg("threads"), nb::arg("gemm").none())
      .def("run", [](Own &self, nb::bytes packed, int steps, uintptr_t parameters,
                     uintptr_t velocities, const std::vector<uintptr_t> &carried) {
        const Task task = unpack<Task>(packed).at(0);
        const WithoutGil released;
        self.run(task, steps, reinterpret_cast<T *>(parameters), reinterpret_cast<T *>(velocities),
                 carried);
      });
}

// The builds that this CPU can run, best first.
std::vector<std::string> supported_builds() {
  std::vector<std::string> builds;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
    builds.push_back("avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi"))
    builds.push_back("avx2");
#endif
  builds.push_back("portable");
  return builds;
}

} // namespace

#define DK_NAME(Name) #Name,
#define DK_TWO_NAMES(Name) #Name "ValueOp", #Name "SlopeOp",
#define DK_DEFINE(name) NB_MODULE(name, module)
DK_DEFINE(DK_MODULE) {
  using Names = std::vector<std::string>;
  define_machine<float>(module, "Machine32");
  define_machine<double>(module, "Machine64");
  define_gibbs_machine<float>(module, "GibbsMachine32");
  define_gibbs_machine<double>(module, "GibbsMachine64");
  module.def("supported_builds", supported_builds);
  module.attr("activations") = Names{DK_ACTIVATIONS(DK_NAME)};
  module.attr("losses") = Names{DK_LOSSES(DK_NAME)};
  module.attr("optimizers") = Names{DK_OPTIMIZERS(DK_NAME)};
  module.attr("operations") = Names{DK_OPERATIONS(DK_NAME) DK_ACTIVATIONS(DK_TWO_NAMES)};
  module.attr("units") = Names{DK_UNITS(DK_NAME)};
}
