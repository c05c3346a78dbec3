! Calls the surrogate from Fortran, and compares it with the function that it has learnt.
program caller
  use, intrinsic :: iso_fortran_env, only: error_unit
  use surrogate
  implicit none

  integer, parameter :: steps = 50, most_points = 1000
  real(c_float) :: x(surrogate_inputs, most_points), y(surrogate_outputs, most_points)
  character(4096) :: path
  type(c_ptr) :: model
  integer :: step, points, i, wrong

  if (command_argument_count() /= 1) then
    write (error_unit, '(a)') 'usage: fortran_caller FILE', &
      'To make the file, run train.py FILE'
    stop 2
  end if
  call get_command_argument(1, path)
  model = surrogate_open(trim(path)//c_null_char)
  if (.not. c_associated(model)) call fail

  wrong = 0
  do step = 1, steps
    points = step*most_points/steps
    x(1, :points) = [(real(i - 1)/points, i=1, points)]
    x(2, :points) = real(step)/steps
    if (surrogate_run(model, x, y, int(points, c_int64_t)) /= 0) call fail
    wrong = wrong + count(.not. abs(y(1, :points) - sin(3*x(1, :points))*x(2, :points)) < 0.05)
  end do
  print '(a, i0, a, i0, a, i0, a)', 'Fortran: ', wrong, ' wrong values, ', &
    surrogate_replays(model), ' replays in ', steps, ' calls'
  call surrogate_close(model)
  if (wrong /= 0) stop 1

contains

  subroutine fail
    write (error_unit, '(a)') surrogate_message()
    call surrogate_close(model)
    stop 1
  end subroutine
end program
