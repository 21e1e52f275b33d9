// fmt's out-of-line functions, compiled once. Distributions ship them as a shared library only, and
// header-only mode would compile them again in every source. This serves fmt 8 to 12.

#include <locale>

#include <fmt/format-inl.h>

namespace fmt {

using namespace detail;  // Where locale_ref was before fmt 12.

template std::locale locale_ref::get<std::locale>() const;
#if FMT_VERSION < 120000
template locale_ref::locale_ref(const std::locale&);
#endif

namespace detail {

template dragonbox::decimal_fp<float> dragonbox::to_decimal(float);
template dragonbox::decimal_fp<double> dragonbox::to_decimal(double);
template thousands_sep_result<char> thousands_sep_impl(locale_ref);
template char decimal_point_impl(locale_ref);

#if FMT_VERSION < 110100
template void vformat_to(buffer<char>&, string_view, format_args, locale_ref);
#endif

#if FMT_VERSION < 90000
template int format_float(double, int, float_specs, buffer<char>&);
template int format_float(long double, int, float_specs, buffer<char>&);
template int snprintf_float(double, int, float_specs, buffer<char>&);
template int snprintf_float(long double, int, float_specs, buffer<char>&);
#endif

}  // namespace detail
}  // namespace fmt
