! The functions of surrogate.h, for Fortran. Fortran stores an array column by column, so its
! x(inputs, points) is C's x[points][inputs].
module surrogate
  use, intrinsic :: iso_c_binding
  implicit none

  integer, parameter :: surrogate_inputs = 2, surrogate_outputs = 1

  interface
    ! The path has to end in c_null_char.
    type(c_ptr) function surrogate_open(path) bind(c)
      import :: c_ptr, c_char
      character(kind=c_char), intent(in) :: path(*)
    end function

    integer(c_int) function surrogate_run(model, x, y, points) bind(c)
      import :: c_ptr, c_int, c_float, c_int64_t
      type(c_ptr), value :: model
      real(c_float), intent(in) :: x(*)
      real(c_float), intent(out) :: y(*)
      integer(c_int64_t), value :: points
    end function

    integer(c_int64_t) function surrogate_replays(model) bind(c)
      import :: c_ptr, c_int64_t
      type(c_ptr), value :: model
    end function

    subroutine surrogate_close(model) bind(c)
      import :: c_ptr
      type(c_ptr), value :: model
    end subroutine
  end interface

contains

  ! The text of C's surrogate_error, as a Fortran string.
  function surrogate_message() result(message)
    character(:), allocatable :: message
    character(kind=c_char), pointer :: letters(:)
    interface
      type(c_ptr) function surrogate_error() bind(c)
        import :: c_ptr
      end function
      integer(c_size_t) function strlen(text) bind(c)
        import :: c_ptr, c_size_t
        type(c_ptr), value :: text
      end function
    end interface

    call c_f_pointer(surrogate_error(), letters, [strlen(surrogate_error())])
    message = transfer(letters, repeat(' ', size(letters)))
  end function
end module
